#include "tools/snapctl/process/files_set_aside.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"

#define LATER "%s.later-XXXXXX"

/* The kernel grants a read lease only on a file that no one has open for writing. */
bool path_is_being_written(const json_t *owner, const char *path) {
    AUTO_CLOSE int fd = owner_open(owner, path, O_RDONLY | O_NONBLOCK);
    (void)fcntl(fd, F_SETSIG, SIGURG); /* which is ignored, should anyone open it just now */
    if (fcntl(fd, F_SETLEASE, F_RDLCK) < 0)
        return errno == EAGAIN;
    (void)fcntl(fd, F_SETLEASE, F_UNLCK);
    return false;
}

/* Fills in the name's XXXXXX. */
static int create(const json_t *owner, char *name) {
    AUTO_PARENT struct parent parent = parent_open(owner, name);
    AUTO_FREE char *inside = text_format("%s/%s", descriptor_path(parent.fd).text, parent.name);
    int fd = mkostemp(inside, O_CLOEXEC);
    size_t length = strlen(parent.name);
    memcpy(name + strlen(name) - length, inside + strlen(inside) - length, length);
    permissions_apply(owner, fd);
    return fd;
}

static bool copy_part(int from, off_t start, off_t end, int to) {
    while (start < end)
        if (sendfile(to, from, &start, (size_t)(end - start)) <= 0)
            return false;
    return true;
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

int set_aside_tail(const json_t *owner, const char *path, uint64_t size, char **ret_name) {
    AUTO_CLOSE int file = owner_open(owner, path, O_RDWR);
    off_t end = lseek(file, 0, SEEK_END);
    if (end <= (off_t)size)
        return end < 0 ? -1 : 0;
    AUTO_FREE char *name = text_format(LATER, path);
    AUTO_CLOSE int fd = create(owner, name);
    if (fd < 0)
        return -1;
    if (!copy_part(file, (off_t)size, end, fd) || fsync(fd) < 0 ||
        ftruncate(file, (off_t)size) < 0) {
        AS_OWNER_OF(owner);
        (void)unlink(name);
        return -1;
    }
    print_warning("%s is put back as it was at the dump; %s is in %s", path,
                  size ? "what it had grown by" : "what it had become", name);
    if (ret_name)
        *ret_name = TAKE(name);
    return 0;
}

int set_aside_open_copy(const json_t *owner, const char *path) {
    AUTO_FREE char *name = text_format("%s.copy-XXXXXX", path);
    int fd = create(owner, name);
    if (fd >= 0)
        print_warning("%s is in use or out of reach, so the copy writes to %s", path, name);
    return fd;
}

int set_aside_copy(const json_t *owner, const char *path, uint64_t size) {
    ONLY_READING;
    AUTO_CLOSE int file = owner_open(owner, path, O_RDONLY);
    off_t end = lseek(file, 0, SEEK_END);
    int fd = end < 0 ? -1 : set_aside_open_copy(owner, path);
    if (fd >= 0 && !copy_part(file, 0, MIN(end, (off_t)size), fd))
        close_pointed(&fd);
    return fd;
}
