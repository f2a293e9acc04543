#include "common/store/open.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/failure.h"

#define MARKER_PREFIX "gpusnap store, format "
#define MARKER_TEXT MARKER_PREFIX "1\n"
#define STORE_VERSION 1
#define CROWD_SNAPSHOTS 256
#define EMPTY_STORE_SIZE (16 * KIB) /* a block each for the marker and three folders */

static int fail_to_open(const struct store *store, int error) {
    if (error == ENOSPC || error == EDQUOT || error == EFBIG)
        return fail_errno(error, "setting up the store %s needs at least %s", store->path,
                          size_text(EMPTY_STORE_SIZE).text);
    return fail_errno(error, "cannot %s the store %s",
                      store->access == STORE_WRITE ? "write to" : "read", store->path);
}

static int open_folder(const struct store *store, int parent, const char *path, int *ret_fd) {
    int fd = file_open(parent, path, O_RDONLY | O_DIRECTORY);
    if (fd == -ENOENT && store->access == STORE_READ)
        return 0;
    if (fd == -ENOENT) {
        int error = folder_make(parent, path);
        fd = error ? error : file_open(parent, path, O_RDONLY | O_DIRECTORY);
    }
    *ret_fd = fd;
    return fd < 0 ? fail_to_open(store, -fd) : 0;
}

static int stop_at_once(void *context, const char *name) {
    (void)context;
    (void)name;
    return 1;
}

/* `unused` excuses what mkdir makes under a umask of 002: nobody has put anything there yet. */
static int check_private(const struct store *store, int fd, const char *part, bool unused) {
    struct stat status;
    if (fd < 0)
        return 0;
    if (fstat(fd, &status) < 0)
        return fail_to_open(store, errno);
    if (store->access == STORE_WRITE && status.st_uid != geteuid())
        return fail(OUTCOME_REFUSED,
                    "the store %s belongs to another user (uid %u); name one that uid %u owns",
                    store->path, status.st_uid, geteuid());
    if (status.st_mode & (S_IWGRP | S_IWOTH) && !(unused && (status.st_mode & 0777) == 0775))
        return fail(OUTCOME_REFUSED, "other users can write to the store %s%s (mode %04o); %s",
                    store->path, part, status.st_mode & 07777,
                    status.st_mode & S_ISVTX /* shared on purpose, as /tmp and /dev/shm are */
                        ? "name a new folder inside it"
                        : "make it private with chmod go-w, or name a new folder");
    if (unused && store->access == STORE_WRITE)
        (void)fchmod(fd, status.st_mode & S_IRWXU);
    return 0;
}

static int check_marker(const struct store *store) {
    bool writing = store->access == STORE_WRITE;
    AUTO_FILE int fd = file_open(store->root, MARKER_NAME, writing ? O_RDWR | O_CREAT : O_RDONLY);
    if (fd < 0)
        return fd == -ENOENT && !writing ? 0 : fail_to_open(store, -fd);
    char text[64] = "";
    if (pread(fd, text, sizeof text - 1, 0) < 0)
        return fail_to_open(store, errno);
    if (!text[0]) { /* new, or never reached the disk; racing writers write the same bytes */
        int error = writing ? file_write(fd, MARKER_TEXT, strlen(MARKER_TEXT), 0) : 0;
        return error ? fail_to_open(store, -error) : 0;
    }

    bool is_ours = text_starts_with(text, MARKER_PREFIX);
    unsigned long version = is_ours ? strtoul(text + strlen(MARKER_PREFIX), NULL, 10) : 0;
    if (version == 0)
        return fail(OUTCOME_DAMAGED, "%s/%s is damaged; delete it, and it will be made again",
                    store->path, MARKER_NAME);
    if (version > STORE_VERSION)
        return fail(OUTCOME_REFUSED,
                    "the store %s has format %lu, from a newer gpusnap; this one reads format %d",
                    store->path, version, STORE_VERSION);
    return 0;
}

int store_open_subfolder(const struct store *store, const char *part, int *ret_fd) {
    TRY(open_folder(store, store->root, part + 1, ret_fd));
    return check_private(store, *ret_fd, part, false);
}

static char *alias, *aliased;

void store_set_alias(const char *path, const char *real_path) {
    aliased = strdup(real_path);
    alias = aliased ? strdup(path) : NULL;
}

const char *store_real_path(const char *path) {
    return alias && strcmp(path, alias) == 0 ? aliased : path;
}

static int open_folders(struct store *store, int folder) {
    TRY(open_folder(store, folder, folder == AT_FDCWD ? store_real_path(store->path) : ".",
                    &store->root));
    if (store->root < 0)
        return 0;
    int used = folder_each(store->root, stop_at_once, NULL);
    TRY(used);
    TRY(check_private(store, store->root, "", !used));
    TRY(check_marker(store));
    TRY(store_open_subfolder(store, "/packs", &store->packs));
    return store_open_subfolder(store, "/snapshots", &store->snapshots);
}

int store_open(const char *path, enum store_access access, struct store **ret_store) {
    return store_open_folder(AT_FDCWD, path, access, ret_store);
}

int store_open_folder(int folder, const char *path, enum store_access access,
                      struct store **ret_store) {
    if (!path[0])
        return fail(OUTCOME_USAGE, "the store's path is empty");
    CLEANUP(store_close_pointed) struct store *store = malloc(sizeof *store);
    if (!store)
        return fail_memory();
    *store = (struct store){strdup(path), access,          .root = -1,
                            .packs = -1,  .snapshots = -1, .crowd_snapshots = CROWD_SNAPSHOTS};
    if (!store->path)
        return fail_memory();
    TRY(open_folders(store, folder));
    *ret_store = TAKE(store);
    return 0;
}

void store_close(struct store *store) {
    if (!store)
        return;
    (void)file_close(&store->root);
    (void)file_close(&store->packs);
    (void)file_close(&store->snapshots);
    free(store->path);
    free(store);
}

bool store_is_owned_by(const struct store *store, uint32_t uid) {
    const int folders[] = {store->root, store->packs, store->snapshots};
    struct stat status;
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        if (fstat(folders[i], &status) < 0 || status.st_uid != uid)
            return false;
    return true;
}

int store_sync_path(const struct store *store) {
    AUTO_FILE int fd = file_open(store->root, MARKER_NAME, O_RDONLY);
    int error = fd < 0 ? fd : file_sync(fd);

    /* Any parent may be as new as the store, short of one that is unreadable or a mount's own. */
    struct stat below = {0};
    for (int level = 0; !error; level++) {
        int next = level ? file_open(fd, "..", O_RDONLY) : file_open(store->root, ".", O_RDONLY);
        (void)file_close(&fd);
        fd = next;
        struct stat status;
        if (fd < 0 || fstat(fd, &status) < 0 ||
            (level && (status.st_dev != below.st_dev || status.st_ino == below.st_ino)))
            break;
        error = file_sync(fd);
        below = status;
    }
    return error;
}

uint64_t store_space(const struct store *store) {
    return folder_space(store->packs);
}
