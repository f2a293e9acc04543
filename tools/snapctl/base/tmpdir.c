#include "tools/snapctl/base/tmpdir.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/mount.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "common/base/host_limits.h"
#include "common/store/files.h"
#include "tools/snapctl/base/output.h"

#define PREFIX "gpusnap-scratch-"
#define STRAY_AGE_S 3600

/* Running out would have the kernel kill the largest process, which is the one being dumped. The
 * store may be in memory too, hence twice. */
static bool fits_in_memory(uint64_t bytes) {
    return 2 * bytes <= memory_available();
}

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

void tmpdir_sweep(const char *parent) {
    DIR *folder = opendir(parent);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        if (strncmp(entry->d_name, PREFIX, strlen(PREFIX)) != 0)
            continue;
        AUTO_CLOSE int fd = folder_open_nofollow(dirfd(folder), entry->d_name);
        struct stat status;
        if (fd >= 0 && fstat(fd, &status) == 0 && status.st_uid == geteuid() &&
            status.st_mtime + STRAY_AGE_S < time(NULL) && flock(fd, LOCK_EX | LOCK_NB) == 0)
            folder_remove(dirfd(folder), entry->d_name);
    }
    if (folder)
        (void)closedir(folder);
}

int tmpdir_open_in(struct tmpdir *tmpdir, const char *parent) {
    tmpdir_sweep(parent);
    AUTO_FREE char *path = text_format("%s/" PREFIX "XXXXXX", parent);
    if (!mkdtemp(path))
        return fail_errno(errno, "cannot make a folder in %s", parent);
    tmpdir->path = TAKE(path);
    tmpdir->fd = open(tmpdir->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (tmpdir->fd < 0 || flock(tmpdir->fd, LOCK_EX) < 0)
        return fail_errno(errno, "cannot open %s", tmpdir->path);
    return 0;
}

int tmpdir_open(struct tmpdir *tmpdir, uint64_t bytes) {
    if (fits_in_memory(bytes) && (tmpdir->fd = open_in_memory()) >= 0)
        return 0;
    return tmpdir_open_in(tmpdir, "/var/tmp");
}

void tmpdir_close(struct tmpdir *tmpdir) {
    if (tmpdir->path)
        folder_remove(AT_FDCWD, tmpdir->path);
    free(TAKE(tmpdir->path));
    close_pointed(&tmpdir->fd);
}
