#include "tools/snapctl/process/files_set_aside.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/output.h"

#define LATER "%s.later-XXXXXX"

/* The kernel grants a read lease only on a file that no one has open for writing. */
bool file_is_being_written(int fd) {
    (void)fcntl(fd, F_SETSIG, SIGURG); /* which is ignored, should anyone open it just now */
    if (fcntl(fd, F_SETLEASE, F_RDLCK) < 0)
        return errno == EAGAIN;
    (void)fcntl(fd, F_SETLEASE, F_UNLCK);
    return false;
}

int set_aside_file(const json_t *owner, const char *path) {
    AS_OWNER_OF(owner);
    AUTO_FREE char *name = text_format(LATER, path);
    AUTO_CLOSE int fd = mkostemp(name, O_CLOEXEC);
    if (fd < 0)
        return -1;
    if (rename(path, name) < 0) {
        (void)unlink(name);
        return -1;
    }
    print_warning("%s is put back as it was at the dump; what it had become is in %s", path, name);
    return 0;
}

static int copy_part(const json_t *owner, char *name, int from, off_t start, off_t end) {
    AS_OWNER_OF(owner);
    int fd = mkostemp(name, O_CLOEXEC);
    while (fd >= 0 && start < end) {
        if (sendfile(fd, from, &start, (size_t)(end - start)) <= 0) {
            close_pointed(&fd);
            (void)unlink(name);
        }
    }
    return fd;
}

int set_aside_tail(const json_t *owner, const char *path, int reading, int writing, uint64_t size) {
    off_t end = lseek(reading, 0, SEEK_END);
    if (end <= (off_t)size)
        return 0;
    AUTO_FREE char *name = text_format(LATER, path);
    AUTO_CLOSE int fd = copy_part(owner, name, reading, (off_t)size, end);
    if (fd < 0 || ftruncate(writing, (off_t)size) < 0)
        return -1;
    print_warning("%s is cut back to where it was at the dump; the rest is in %s", path, name);
    return 0;
}

int set_aside_copy(const json_t *owner, const char *path, int reading, uint64_t size) {
    AUTO_FREE char *name = text_format("%s.copy-XXXXXX", path);
    int fd = copy_part(owner, name, reading, 0, (off_t)size);
    if (fd >= 0)
        print_warning("another process writes to %s, so the copy writes to %s", path, name);
    return fd;
}
