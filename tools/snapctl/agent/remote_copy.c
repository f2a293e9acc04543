#include "tools/snapctl/agent/remote_copy.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/store/manifest.h"
#include "common/store/names.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/remote/push.h"
#include "tools/snapctl/remote/stream.h"
#include "tools/snapctl/snapshot/open.h"

static int prepare(const struct account *account, struct remote *remote) {
    const struct agent_settings *settings = account->settings;
    bool has_separator = strchr(":/", settings->remote[strlen(settings->remote) - 1]);
    AUTO_FREE char *address =
        text_format("%s%s%s", settings->remote, has_separator ? "" : "/", account->owner);
    remote->rclone.timeout_ms = settings->remote_timeout_ms;
    remote->transfers = settings->transfers;
    return remote_prepare(remote, address, settings->rclone);
}

/* A file for each dump that has been on the remote. Another remote has another folder. */
static char *marks_folder(const struct account *account) {
    const char *address = account->settings->remote;
    return text_format("%s/on-remote-%016" PRIx64, account->folder,
                       hash_of(address, strlen(address)).low);
}

static void mark(const struct account *account, const char *id) {
    AUTO_FREE char *folder = marks_folder(account), *path = text_format("%s/%s", folder, id);
    (void)mkdir(folder, 0700);
    (void)mknod(path, S_IFREG | 0600, 0);
}

/* What another host has forgotten goes here too, or it would use up the quota. */
static void drop_unlisted(const struct account *account, const struct listing *marks,
                          const struct remote *remote) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    for (int i = 0; remote->file_count && i < marks->count; i++) {
        const char *id = marks->entries[i]->d_name;
        struct snapshot_info info;
        if (remote_find(remote, REMOTE_INFO, strtoull(id, NULL, 16)) ||
            (!store && store_open(account->store, STORE_WRITE, &store) < 0))
            continue;
        if (store_find(store, id, &info) < 0 ||
            store_forget_unless(store, &info, NAMING_FORMER) == 0)
            (void)unlinkat(marks->fd, id, 0);
    }
    if (store)
        account_free_space(store);
}

static int push(const struct account *account, const char *id) {
    AUTO_REMOTE struct remote remote = REMOTE_CLOSED;
    AUTO_STORED struct stored stored = {0};
    AUTO_JSON json_t *seconds = json_object();
    struct phases phases = phases_start(seconds);
    TRY(prepare(account, &remote));
    TRY(stored_open(account->store, id, &stored));
    TRY(remote_open(&remote, account->store, stored.info));
    TRY(push_snapshot(&remote, stored.snapshot, &phases, &(struct snapshot_info){0}));
    mark(account, id);
    return 0;
}

int remote_copy_fetch(const struct account *account, const char *name) {
    if (!account->settings->remote)
        return 0;
    AUTO_STREAM struct stream stream = STREAM_CLOSED;
    CLEANUP(pull_free_pointed) struct pull *pull = NULL;
    struct snapshot_info info;
    stream.store_path = account->store;
    TRY(prepare(account, &stream.remote));
    AUTO_FREE char *folder = marks_folder(account);
    AUTO_LISTING struct listing marks =
        listing_read(AT_FDCWD, folder); /* older than the remote's */
    int result = stream_find(&stream, name, &info);
    if (result == 0 || result == -OUTCOME_MISSING)
        drop_unlisted(account, &marks, &stream.remote);
    if (result == -OUTCOME_MISSING || (result == 0 && manifest_is_listed(stream.store, info.id)))
        return 0;
    TRY(result);
    TRY(account_check_quota(account));
    int was_here = pull_begin(&stream.remote, stream.store, account->store, NULL, &info, &pull);
    TRY(was_here ?: pull_run(pull));
    mark(account, info.id);
    return 0;
}

int remote_copy_forget(const struct account *account, const char *id) {
    if (!account->settings->remote)
        return 0;
    AUTO_REMOTE struct remote remote = REMOTE_CLOSED;
    uint64_t number = strtoull(id, NULL, 16);
    TRY(prepare(account, &remote));
    TRY(remote_open(&remote, account->store, NULL));
    if (!remote_find(&remote, REMOTE_INFO, number))
        return 0;
    AUTO_FREE char *file =
        text_format("%s/%s", remote.address.target, remote_name(REMOTE_INFO, number).text);
    return rclone_run(&remote.rclone, (const char *[]){"deletefile", file, NULL}, (struct gauge){0},
                      NULL);
}

json_t *remote_copy_list_store(const struct account *account) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    if (!account->settings->remote || store_open(account->store, STORE_READ, &store) < 0 ||
        store_list(store, NULL, NULL, &infos, &count) < 0)
        return NULL;
    json_t *ids = json_object();
    for (size_t i = 0; i < count; i++)
        json_put(ids, infos[i].id, json_true());
    return ids;
}

int remote_copy_follow_store(const struct account *account, json_t *before) {
    AUTO_JSON json_t *now = remote_copy_list_store(account);
    const char *id;
    json_t *unused;
    bool has_pushed = false;
    json_object_foreach(now, id, unused) {
        if (!json_object_get(before, id)) {
            TRY(push(account, id));
            has_pushed = true;
        }
    }
    json_object_foreach(before, id, unused) {
        if (has_pushed && !json_object_get(now, id))
            TRY(remote_copy_forget(account, id));
    }
    return 0;
}
