#include "tools/snapctl/base/tmpdir.h"

#include <errno.h>
#include <fnmatch.h>
#include <linux/mount.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "common/base/host_limits.h"
#include "common/store/files.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"

#define IMAGES_FOLDER (caller ? caller->images : "/var/tmp")
#define SCRATCH_AGE_S 3600 /* a process whose dump was killed resumes from its own store */
#define LOCK_NAME "lock"   /* NFS locks only a writable file */

/* Running out would have the kernel kill the largest process, which is the one being dumped. The
 * store may be in memory too, hence twice. */
static bool fits_in_memory(uint64_t bytes) {
    return 2 * bytes <= memory_available();
}

/* Returns a descriptor, or -1. */
static int open_in_memory(void) {
    AUTO_CLOSE int context = (int)syscall(SYS_fsopen, "tmpfs", FSOPEN_CLOEXEC);
    if (context < 0)
        return -1;
    static const char *const settings[][2] = {
        {"mode", "0700"}, {"size", "100%"}, {"huge", "within_size"}};
    for (size_t i = 0; i < COUNT_OF(settings); i++) /* a kernel may lack huge pages */
        (void)syscall(SYS_fsconfig, context, FSCONFIG_SET_STRING, settings[i][0], settings[i][1],
                      0);
    if (syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0)
        return -1;
    AUTO_CLOSE int mount = (int)syscall(SYS_fsmount, context, FSMOUNT_CLOEXEC, 0);
    return mount < 0 ? -1 : openat(mount, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

/* Returns 0 or a negative errno; -ENOENT if the folder was deleted before the lock was had. */
static int lock_folder(int folder, int flags, int *ret_lock) {
    struct stat held, named;
    *ret_lock = openat(folder, LOCK_NAME, flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (*ret_lock < 0 || flock(*ret_lock, LOCK_EX | LOCK_NB) < 0 || fstat(*ret_lock, &held) < 0 ||
        fstatat(folder, LOCK_NAME, &named, 0) < 0)
        return -errno;
    return held.st_ino == named.st_ino ? 0 : -ENOENT;
}

/* The lock goes last, since whoever comes after that may keep the folder. */
static void remove_locked(int parent, const char *name, int folder, int *lock) {
    AUTO_LISTING struct listing inside = listing_read(folder, ".");
    for (int i = 0; i < inside.count; i++)
        if (strcmp(inside.entries[i]->d_name, LOCK_NAME) != 0)
            folder_remove(folder, inside.entries[i]->d_name);
    (void)unlinkat(folder, LOCK_NAME, 0);
    close_pointed(lock);
    (void)unlinkat(parent, name, AT_REMOVEDIR);
}

static bool is_older(const struct stat *status, unsigned age_s) {
    return !age_s || status->st_mtime + age_s < time(NULL);
}

/* People may give a folder such a name too. Ours has a lock in it, or else nothing, but for the
 * scratch folders of older releases, which locked the folder itself. */
static void remove_if_abandoned(int parent, const char *name, unsigned age_s) {
    struct stat status;
    AUTO_CLOSE int folder = folder_open_nofollow(parent, name), lock = -1;
    if (folder < 0 || fstat(folder, &status) < 0 || status.st_uid != geteuid() ||
        !is_older(&status, age_s))
        return;
    int error = lock_folder(folder, 0, &lock);
    if (error == -ENOENT && text_starts_with(name, SCRATCH_PREFIX) &&
        is_older(&status, SCRATCH_AGE_S))
        error = flock(folder, LOCK_EX | LOCK_NB) < 0 ? -errno : 0;
    if (!error)
        remove_locked(parent, name, folder, &lock);
    else if (error == -ENOENT)
        (void)unlinkat(parent, name, AT_REMOVEDIR);
}

void tmpdir_sweep(const char *parent, const char *pattern, unsigned age_s) {
    AUTO_LISTING struct listing all = listing_read(AT_FDCWD, parent);
    for (int i = 0; i < all.count; i++)
        if (fnmatch(pattern, all.entries[i]->d_name, 0) == 0)
            remove_if_abandoned(all.fd, all.entries[i]->d_name, age_s);
}

void tmpdir_sweep_scratch(const char *parent) {
    tmpdir_sweep(parent, SCRATCH_PREFIX "*", SCRATCH_AGE_S);
}

void tmpdir_sweep_images(void) {
    tmpdir_sweep(IMAGES_FOLDER, SCRATCH_PREFIX "??????", 0);
}

int tmpdir_claim(struct tmpdir *tmpdir) {
    if (mkdir(tmpdir->path, 0700) < 0 && errno != EEXIST)
        return -errno;
    tmpdir->fd = folder_open_nofollow(AT_FDCWD, tmpdir->path);
    int error = tmpdir->fd < 0 ? -errno : lock_folder(tmpdir->fd, O_CREAT, &tmpdir->lock);
    if (!error || error == -ENOSYS || error == -EOPNOTSUPP || error == -ENOLCK)
        return 0;
    close_pointed(&tmpdir->lock);
    close_pointed(&tmpdir->fd);
    return error;
}

int tmpdir_make(struct tmpdir *tmpdir, const char *parent, const char *prefix) {
    int error;
    do { /* until it is locked, another command may take it for abandoned */
        free(tmpdir->path);
        tmpdir->path = text_format("%s/%sXXXXXX", parent, prefix);
        if (!mkdtemp(tmpdir->path))
            return fail_errno(errno, "cannot make a folder in %s", parent);
        error = tmpdir_claim(tmpdir);
    } while (error == -ENOENT || error == -EWOULDBLOCK);
    return error ? fail_errno(-error, "cannot use the folder %s", tmpdir->path) : 0;
}

int tmpdir_open_in(struct tmpdir *tmpdir, const char *parent) {
    tmpdir_sweep_scratch(parent);
    return tmpdir_make(tmpdir, parent, SCRATCH_PREFIX);
}

int tmpdir_open(struct tmpdir *tmpdir, uint64_t bytes) {
    tmpdir_sweep_images();
    if (fits_in_memory(bytes) && (tmpdir->fd = open_in_memory()) >= 0)
        return 0;
    return tmpdir_make(tmpdir, IMAGES_FOLDER, SCRATCH_PREFIX);
}

void tmpdir_close(struct tmpdir *tmpdir) {
    if (tmpdir->path && tmpdir->fd >= 0 && !tmpdir->lasts)
        remove_locked(AT_FDCWD, tmpdir->path, tmpdir->fd, &tmpdir->lock);
    free(TAKE(tmpdir->path));
    close_pointed(&tmpdir->lock);
    close_pointed(&tmpdir->fd);
}
