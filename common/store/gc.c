/* Forgets snapshots, and deletes what none refers to. Only names that the store makes are ever
 * deleted, so a store may share a folder with other files. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/disk_index.h"
#include "common/store/manifest.h"
#include "common/store/names.h"

#define LOCK_POLL_NS (2 * NS_PER_MS)
#define GIVE_WAY_NS (5 * NS_PER_S)
#define GIVE_WAY_BRIEFLY_NS NS_PER_S

/* Root may delete in a user's store, where a link must not lead it into someone else's. */
static int check_one_owner(const struct store *store) {
    const int parts[] = {store->packs, store->snapshots};
    struct stat whole, part;
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (fstat(store->root, &whole) == 0 && fstat(parts[i], &part) == 0 &&
            part.st_uid != whole.st_uid)
            return fail(OUTCOME_FAILED,
                        "nothing is deleted from the store %s, as it belongs to uid %u but its "
                        "folder %s to uid %u",
                        store->path, whole.st_uid, i ? "snapshots" : "packs", part.st_uid);
    return 0;
}

/* No reader can pin such a file, so it needs no lock. */
static bool is_beyond_opening(const struct store *store, const char *id) {
    AUTO_FILE int fd = -1;
    int result;
    KEEPING_FAILURE(result = manifest_open(store, id, O_RDONLY, &fd));
    return result == -OUTCOME_DAMAGED;
}

static int check_naming(const struct store *store, const struct snapshot_info *info,
                        enum naming kept) {
    AUTO_NAMES struct names names = {0};
    TRY(names_read(store, &names));
    return naming_of(&names, info) < kept
               ? 0
               : fail(OUTCOME_REFUSED, "snapshot %s has a name, which keeps it", info->id);
}

/* `info` is NULL if names do not count. */
static int forget(struct store *store, const char *id, const struct snapshot_info *info,
                  enum naming kept) {
    uint64_t number;
    if (!file_name_parse(id, "", &number))
        return fail(OUTCOME_USAGE, "'%s' is not a snapshot's id", id);
    TRY(check_one_owner(store));
    AUTO_LOCKED_FILE int fd = -1;
    int result = manifest_lock(store, id, LOCK_EX, &fd);
    if (result < 0 && !is_beyond_opening(store, id))
        return result == -OUTCOME_MISSING ? 0 : result;
    if (info) /* under the lock, as whoever gives it a name pins it meanwhile */
        TRY(check_naming(store, info, kept));
    if (unlinkat(store->snapshots, file_name(number, SNAPSHOT_SUFFIX).text, 0) < 0 &&
        errno != ENOENT)
        return fail_errno(errno, "cannot forget snapshot %s", id);
    return 0;
}

int store_forget(struct store *store, const char *id) {
    return forget(store, id, NULL, NAMING_NONE);
}

int store_forget_unless(struct store *store, const struct snapshot_info *info, enum naming kept) {
    return forget(store, info->id, info, kept);
}

struct strays {
    struct store *store;
    int count;
};

static int forget_if_stray(void *context, const char *id, int result,
                           const struct manifest *manifest) {
    struct strays *strays = context;
    if (result == 0 && manifest_is_stray(strays->store, manifest))
        strays->count += store_forget(strays->store, id) == 0;
    return 0;
}

int store_forget_strays(struct store *store) {
    struct strays strays = {.store = store};
    TRY(manifest_each(store, forget_if_stray, &strays));
    return strays.count;
}

struct sweep {
    const struct store *store;
    int folder;
    const char *suffix;
    const struct pack_refs *pack_refs;
    struct gc_options *gc;
    bool has_synced;
};

static int delete_file(void *context, const char *name) {
    const struct sweep *sweep = context;
    uint64_t id;
    if (!file_name_parse(name, sweep->suffix, &id))
        return 0;
    struct stat status = {0};
    (void)fstatat(sweep->folder, name, &status, AT_SYMLINK_NOFOLLOW);
    if (unlinkat(sweep->folder, name, 0) == 0)
        sweep->gc->freed_bytes += (uint64_t)status.st_size;
    else if (errno != ENOENT) /* the others must go all the same */
        sweep->gc->failure =
            fail_errno(errno, "cannot delete %s from the store %s", name, sweep->store->path);
    return 0;
}

static int delete_all(const struct store *store, int folder, const char *suffix,
                      struct gc_options *gc) {
    return folder_each(folder, delete_file, &(struct sweep){store, folder, suffix, .gc = gc});
}

/* Freeing a pack's pages is slow, so under the lock it only loses its name. */
static int retire_pack(void *context, const char *name) {
    struct sweep *sweep = context;
    uint64_t id;
    if (!file_name_parse(name, PACK_SUFFIX, &id) || pack_refs_find(sweep->pack_refs, id))
        return 0;
    uint64_t unreadable_ns = sweep->pack_refs->unreadable_ns;
    if (unreadable_ns && pack_begun_ns(sweep->store, id) <= unreadable_ns)
        return 0;
    /* Or a power cut could bring a forgotten snapshot back without its packs. A full disk may
     * refuse the sync, and needs its gc all the same. */
    if (!sweep->has_synced)
        (void)file_sync(sweep->store->snapshots);
    sweep->has_synced = true;
    if (renameat(sweep->folder, name, sweep->folder, file_name(id, DEAD_SUFFIX).text) == 0)
        return 0;
    return delete_file(context, name); /* a full disk may have no space for the new name */
}

/* An flock has no queue, so writers that overlap would keep gc out for ever. While it waits, it
 * therefore locks packs/, to tell those that have not begun. Safety never rests on it, and it takes
 * no disk space. */
static int open_wait_lock(const struct store *store) {
    return file_open(store->packs, ".", O_RDONLY | O_DIRECTORY);
}

void store_give_way(const struct store *store, bool is_urgent, uint64_t deadline_ns) {
    uint64_t now_ns = monotonic_ns();
    uint64_t most_ns = is_urgent ? GIVE_WAY_BRIEFLY_NS : GIVE_WAY_NS;
    uint64_t left_ns = deadline_ns > now_ns ? deadline_ns - now_ns : 0;
    AUTO_LOCKED_FILE int wait_lock = open_wait_lock(store);
    (void)file_lock(wait_lock, LOCK_SH, now_ns + MIN(most_ns, left_ns / 2));
}

/* Returns 0 or a negative errno. */
static int await_lock(const struct store *store, int lock, const struct gc_options *gc) {
    AUTO_LOCKED_FILE int wait_lock = -1;
    int error;
    while ((error = file_lock(lock, LOCK_EX, 0)) == -EWOULDBLOCK &&
           monotonic_ns() < gc->deadline_ns && !(gc->gives_up && gc->gives_up())) {
        if (wait_lock < 0)
            wait_lock = open_wait_lock(store);
        (void)file_lock(wait_lock, LOCK_EX, 0);
        sleep_ns(LOCK_POLL_NS);
    }
    return error;
}

static int retire_garbage(const struct store *store, struct gc_options *gc) {
    AUTO_LOCKED_FILE int lock =
        store->root < 0 ? -ENOENT : file_open(store->root, MARKER_NAME, O_RDWR);
    int error = lock < 0 ? lock : await_lock(store, lock, gc);
    gc->met_writer = error == -EWOULDBLOCK;
    if (error == -ENOENT || error == -EWOULDBLOCK)
        return 0;
    if (error)
        return fail_errno(-error, "cannot lock the store %s", store->path);

    AUTO_PACK_REFS struct pack_refs pack_refs = {0};
    TRY(disk_index_read_pack_refs(&pack_refs, store));
    if (store->snapshots < 0)
        return 0;
    TRY(delete_all(store, store->snapshots, PART_SUFFIX, gc));
    return folder_each(store->packs, retire_pack,
                       &(struct sweep){store, store->packs, PACK_SUFFIX, &pack_refs, .gc = gc});
}

int store_gc_with(struct store *store, struct gc_options *gc) {
    TRY(check_one_owner(store));
    TRY(store_forget_strays(store));
    TRY(retire_garbage(store, gc));
    TRY(delete_all(store, store->packs, DEAD_SUFFIX, gc));
    return gc->failure;
}

int store_gc(struct store *store) {
    return disk_index_lets_gc_skip(store) ? 0 : store_gc_with(store, &(struct gc_options){0});
}
