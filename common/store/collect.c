/* Forgets snapshots, and deletes what none refers to. Only names that the store makes are ever
 * deleted, so a store may share a folder with other files. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/hints.h"
#include "common/store/manifest.h"

#define STRAY_AGE_NS (3600 * NS_PER_S)

/* Waits out another forgetter, which unlike a pin excludes a shared lock too. */
static bool forgotten_meanwhile(const struct store *store, const char *id, int fd) {
    return file_lock(fd, LOCK_SH, monotonic_ns() + FORGET_WAIT_NS) == 0 &&
           !manifest_is_listed(store, id);
}

int store_forget(struct store *store, const char *id) {
    uint64_t number;
    if (!file_name_parse(id, "", &number))
        return fail(OUTCOME_USAGE, "'%s' is not a snapshot's id", id);
    AUTO_LOCKED_FILE int fd = -1;
    int result = manifest_open(store, id, O_RDWR, &fd); /* NFS locks only a writable file */
    if (result < 0)
        return result == -OUTCOME_MISSING ? 0 : result;

    int error = file_lock(fd, LOCK_EX, 0);
    if (error == EWOULDBLOCK)
        return forgotten_meanwhile(store, id, fd)
                   ? 0
                   : fail(OUTCOME_REFUSED,
                          "snapshot %s is pinned by a suspended process, or is being read", id);
    if (!error && unlinkat(store->snapshots, file_name(number, SNAPSHOT_SUFFIX).text, 0) < 0)
        error = errno;
    return error && error != ENOENT ? fail_errno(error, "cannot forget snapshot %s", id) : 0;
}

static int forget_if_stray(void *store, const char *id, int result,
                           const struct manifest *manifest) {
    if (result < 0 || !manifest->info.for_dump ||
        manifest->info.created_ns + STRAY_AGE_NS > realtime_ns())
        return 0;
    result = store_forget(store, id);
    return result == -OUTCOME_REFUSED ? 0 : result;
}

int store_forget_strays(struct store *store) {
    return manifest_each(store, forget_if_stray, store);
}

struct sweep {
    const struct store *store;
    int folder;
    const char *suffix;
    const struct census *census;
};

static int delete_file(void *context, const char *name) {
    const struct sweep *sweep = context;
    uint64_t id;
    if (!file_name_parse(name, sweep->suffix, &id) || unlinkat(sweep->folder, name, 0) == 0 ||
        errno == ENOENT)
        return 0;
    return fail_errno(errno, "cannot delete %s from the store %s", name, sweep->store->path);
}

static int delete_all(const struct store *store, int folder, const char *suffix) {
    return folder_each(folder, delete_file, &(struct sweep){store, folder, suffix, NULL});
}

/* Freeing a pack's pages is slow, so under the lock it only loses its name. */
static int retire_pack(void *context, const char *name) {
    const struct sweep *sweep = context;
    uint64_t id;
    if (!file_name_parse(name, PACK_SUFFIX, &id) || census_has(sweep->census, id) ||
        renameat(sweep->folder, name, sweep->folder, file_name(id, DEAD_SUFFIX).text) == 0)
        return 0;
    return delete_file(context, name); /* a full disk may have no room for the new name */
}

/* Returns 1 if it had the store to itself. */
static int retire_garbage(const struct store *store) {
    AUTO_LOCKED_FILE int lock =
        store->root < 0 ? -ENOENT : file_open(store->root, MARKER_NAME, O_RDWR);
    int error = lock < 0 ? -lock : file_lock(lock, LOCK_EX, 0);
    if (error == ENOENT || error == EWOULDBLOCK)
        return 0;
    if (error)
        return fail_errno(error, "cannot lock the store %s", store->path);

    AUTO_CENSUS struct census census = {0};
    TRY(hints_take_census(&census, store));
    if (census.incomplete || store->snapshots < 0)
        return 0;
    TRY(delete_all(store, store->snapshots, PART_SUFFIX));
    TRY(folder_each(store->packs, retire_pack,
                    &(struct sweep){store, store->packs, PACK_SUFFIX, &census}));
    return 1;
}

int store_collect(struct store *store) {
    if (hints_spare_collection(store))
        return 0;
    int result = retire_garbage(store);
    return result <= 0 ? result : delete_all(store, store->packs, DEAD_SUFFIX);
}
