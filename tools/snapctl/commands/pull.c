/* `snapctl pull`: fetches a snapshot from a remote. */
#include <unistd.h>

#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/commands/next_command.h"
#include "tools/snapctl/remote/pull.h"
#include "tools/snapctl/snapshot/open.h"

/* It keeps its time, so the name that it was pulled by may have been given to another since. */
static void warn_if_overshadowed(struct store *store, const char *name,
                                 const struct snapshot_info *pulled) {
    struct snapshot_info meant;
    if (store_find(store, name, &meant) == 0 && strcmp(meant.id, pulled->id) != 0)
        print_warning("in this store, '%s' is the %s snapshot %s; call the pulled one %s", name,
                      meant.created_ns > pulled->created_ns ? "newer" : "named", meant.id,
                      pulled->id);
}

int command_pull(const struct arguments *arguments) {
    uint64_t start_ns = monotonic_ns();
    char path[PATH_MAX];
    const char *name = arguments->operands[1] ? arguments->operands[1] : "latest";
    AUTO_REMOTE struct remote remote = REMOTE_CLOSED;
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_JSON json_t *seconds = json_object();
    struct phases phases = phases_start(seconds);
    struct snapshot_info info;
    TRY(arguments_remote(arguments, arguments->operands[0], &remote));
    TRY(arguments_store(arguments, path));
    TRY(store_open(path, STORE_WRITE, &store));
    progress_start("Pulling");
    TRY(remote_open(&remote, path, NULL));
    if (!remote.file_count)
        return fail(OUTCOME_MISSING, "nothing has been pushed to %s%s", remote.address.name,
                    strpbrk(name, ":/") ? "; REMOTE comes before the ID" : "; check its name");
    struct name named;
    TRY(name_read(remote.listed, name, &named));
    TRY(stored_resolve_remote(remote.listed, name, &info));
    CLEANUP(pull_free_pointed) struct pull *pull = NULL;
    int was_here = pull_begin(&remote, store, path, &phases, &info, &pull);
    TRY(was_here ?: pull_run(pull));
    pull_free(TAKE(pull));
    TRY(pull_name(store, named, info.id));

    progress_stop();
    warn_if_overshadowed(store, name, &info);
    uint64_t total_ns = monotonic_ns() - start_ns;
    if (output_is_json()) {
        print_json(remote_report(&remote, &info, total_ns, seconds));
        return 0;
    }
    if (was_here)
        print_line("Snapshot %s is in the store already", info.id);
    else
        print_line("Pulled snapshot %s from %s in %s; %s was fetched", info.id, remote.address.name,
                   duration_text(total_ns).text, size_text(remote.received_bytes).text);
    print_phases(stdout, seconds);
    /* Root restores nothing from a user's store. */
    if (info.kind == SNAPSHOT_PROCESS && geteuid() != 0)
        next_for_remote(&remote, &info, "as root");
    else
        next_for_snapshot(arguments, path, &info, "");
    return 0;
}
