/* `snapctl push`: sends a snapshot to a remote. */
#include "tools/snapctl/remote/push.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/commands/next_command.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/open.h"

/* A REMOTE in the ID's place is not repeated, since it may hold credentials. */
static int open_named(const char *path, const char *name, struct stored *stored) {
    int result = stored_open(path, name, stored);
    if (result == -OUTCOME_MISSING && strpbrk(name, ":/"))
        return fail(OUTCOME_MISSING, "there is no such snapshot in %s; the ID comes before REMOTE",
                    path);
    return result;
}

static int check_whole(const struct snapshot_info *info) {
    if (info->for_dump)
        return fail(
            OUTCOME_REFUSED,
            "snapshot %s is only a part of a dump; push the dump, which `snapctl list` shows",
            info->id);
    if (info->partial && info->kind != SNAPSHOT_PROCESS) /* a dump's image has the rest */
        return fail(OUTCOME_REFUSED,
                    "snapshot %s serves only to resume its own process, since the driver kept some "
                    "of the memory; push a dump instead",
                    info->id);
    return 0;
}

/* A name goes along if the snapshot was pushed by it, unless the remote's was set later. */
static int send_name(struct remote *remote, const char *path, const char *text,
                     const struct snapshot_info *info) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    struct name here, there;
    TRY(store_open(path, STORE_READ, &store));
    TRY(name_read(store, text, &here));
    int result = name_read(remote->listed, text, &there);
    if (strcmp(here.id, info->id) == 0 && here.set_ns > there.set_ns)
        return push_name(remote, &here);
    if (result < 0 || (*there.id && !name_covers(&there, info)))
        print_warning("in %s, '%s' is a name that does not mean snapshot %s; to move it, set it "
                      "with `snapctl tag`, and push it again",
                      remote->address.name, text, info->id);
    return 0;
}

int command_push(const struct arguments *arguments) {
    uint64_t start_ns = monotonic_ns();
    char path[PATH_MAX];
    AUTO_REMOTE struct remote remote = REMOTE_CLOSED;
    AUTO_STORED struct stored stored = {0};
    AUTO_JSON json_t *seconds = json_object();
    struct phases phases = phases_start(seconds);
    struct snapshot_info info;
    TRY(arguments_remote(arguments, arguments->operands[1], &remote));
    TRY(arguments_store(arguments, path));
    TRY(open_named(path, arguments->operands[0], &stored));
    TRY(check_whole(stored.info));
    if (stored.info->kind != SNAPSHOT_PROCESS &&
        metadata_find_named(path, arguments->operands[0], &info) == 0)
        print_warning("snapshot %s holds only GPU state; the newest dump is %s", stored.info->id,
                      info.id);
    progress_start("Pushing");
    TRY(remote_open(&remote, path, stored.info));
    TRY(push_snapshot(&remote, stored.snapshot, &phases, &info));
    TRY(send_name(&remote, path, arguments->operands[0], &info));

    progress_stop();
    uint64_t total_ns = monotonic_ns() - start_ns;
    if (output_is_json()) {
        print_json(remote_report(&remote, &info, total_ns, seconds));
        return 0;
    }
    if (!remote.sent_bytes)
        print_line("Snapshot %s is in %s already", info.id, remote.address.name);
    else
        print_line("Pushed snapshot %s to %s in %s; %s was sent", info.id, remote.address.name,
                   duration_text(total_ns).text, size_text(remote.sent_bytes).text);
    print_phases(stdout, seconds);
    next_for_remote(&remote, &info, "on another host");
    return 0;
}
