#include "tests/unit/store/faults.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/base/util.h"

struct faults faults;

/* The linker's --wrap dictates the symbols. */
#define WRAP(name, symbol)                                                                         \
    __typeof__(name) real_##name __asm__("__real_" symbol);                                        \
    __typeof__(name) faulty_##name __asm__("__wrap_" symbol)

WRAP(pwrite, "pwrite64");
WRAP(pwritev, "pwritev64");
WRAP(fsync, "fsync");
WRAP(fstatvfs, "fstatvfs64");

ssize_t faulty_pwrite(int fd, const void *data, size_t size, off_t offset) {
    if (fcntl(fd, F_GETFL) & O_DIRECT)
        sleep_ns(faults.write_delay_ns);
    if (++faults.writes != faults.failing_write)
        return real_pwrite(fd, data, size, offset);
    errno = ENOSPC;
    return -1;
}

/* It always stops short, as it may. */
ssize_t faulty_pwritev(int fd, const struct iovec *pieces, int count, off_t offset) {
    (void)count;
    return faulty_pwrite(fd, pieces->iov_base, pieces->iov_len / 2, offset);
}

int faulty_fsync(int fd) {
    char link[32];
    char path[PATH_MAX] = "";
    (void)snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".pack"))
        faults.pack_syncs++;
    if (++faults.syncs != faults.failing_sync)
        return 0; /* no test outlives a reboot, so none need wait for the disk */
    errno = EIO;
    return -1;
}

int faulty_fstatvfs(int fd, struct statvfs *status) {
    int result = real_fstatvfs(fd, status);
    if (result == 0 && faults.free_bytes)
        status->f_bavail = status->f_bfree = faults.free_bytes / status->f_frsize;
    return result;
}
