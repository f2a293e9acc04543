#include "common/store/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/store.h"

#define REMOVAL_DEPTH_MAX 4
#define DESCRIPTORS_MAX (1 << 20)
#define FORK_POLL_NS (NS_PER_MS / 10)
#define FORK_WAIT_NS (250 * NS_PER_MS)

/* A bit for each open descriptor. There is no lock, as a fork may come at any moment. */
static _Atomic uint64_t open_bits[DESCRIPTORS_MAX / 64];
static atomic_int words_in_use;

static mode_t extra_mode; /* of what is made */

/* A fork copies the descriptors first and these bits later, so neither may change meanwhile. Each
 * side waits only so long: the disk may be dead, or the program's handlers may hold the fork up. */
static atomic_int forks, changes;

static void begin_change(void) {
    uint64_t end_ns = monotonic_ns() + FORK_WAIT_NS;
    for (changes++; forks > 0 && monotonic_ns() < end_ns; changes++) {
        changes--;
        sleep_ns(FORK_POLL_NS);
    }
}

static void before_fork(void) {
    forks++;
    for (uint64_t end_ns = monotonic_ns() + FORK_WAIT_NS; changes > 0 && monotonic_ns() < end_ns;)
        sleep_ns(FORK_POLL_NS);
}

static void after_fork(void) {
    forks--;
}

static void after_fork_in_child(void) {
    forks = 0;
    changes = 0;
}

void store_watch_forks(void) {
    (void)pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

static uint64_t bit_of(int fd) {
    return (uint64_t)1 << (fd % 64);
}

static void track(int fd) {
    int words = atomic_load(&words_in_use);
    while (words <= fd / 64 && !atomic_compare_exchange_weak(&words_in_use, &words, fd / 64 + 1))
        continue;
    atomic_fetch_or(&open_bits[fd / 64], bit_of(fd));
}

static bool is_tracked(int fd) {
    return fd >= 0 && atomic_load(&open_bits[fd / 64]) & bit_of(fd);
}

void store_drop_inherited(void) {
    int saved_errno = errno;
    for (int word = atomic_load(&words_in_use) - 1; word >= 0; word--)
        for (uint64_t bits = atomic_exchange(&open_bits[word], 0); bits; bits &= bits - 1)
            (void)close(word * 64 + __builtin_ctzll(bits));
    errno = saved_errno;
}

struct file_name file_name(uint64_t id, const char *suffix) {
    struct file_name name;
    (void)snprintf(name.text, sizeof name.text, "%016" PRIx64 "%s", id, suffix);
    return name;
}

bool file_name_parse(const char *text, const char *suffix, uint64_t *ret_id) {
    if (strspn(text, "0123456789abcdefABCDEF") != ID_DIGITS ||
        strcmp(text + ID_DIGITS, suffix) != 0)
        return false;
    *ret_id = strtoull(text, NULL, 16);
    return true;
}

void store_files_make_readable(void) {
    extra_mode = S_IRGRP | S_IXGRP | S_IROTH | S_IXOTH;
}

int file_open(int folder, const char *name, int flags) {
    begin_change();
    /* O_NONBLOCK keeps a FIFO in a file's place from hanging the program. */
    int fd = file_adopt(openat(folder, name, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK,
                               0600 | (extra_mode & 0666)));
    changes--;
    return fd;
}

int file_adopt(int fd) {
    if (fd >= 0 && fd <= STDERR_FILENO) {
        /* The program closed a standard stream; what it prints must not land in a pack. */
        AUTO_CLOSE int low = fd;
        fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    }
    if (fd < 0)
        return -errno;
    if (fd >= DESCRIPTORS_MAX) {
        (void)close(fd);
        return -EMFILE;
    }
    track(fd);
    return fd;
}

int file_create(int folder, const char *suffix, uint64_t *ret_id) {
    if (getrandom(ret_id, sizeof *ret_id, 0) < 0)
        return -errno;
    return file_open(folder, file_name(*ret_id, suffix).text, O_RDWR | O_CREAT | O_EXCL);
}

int file_close(int *fd) {
    int closing = *fd;
    *fd = -1;
    if (!is_tracked(closing))
        return 0;
    begin_change();
    atomic_fetch_and(&open_bits[closing / 64], ~bit_of(closing));
    int error = close(closing) < 0 && errno != EINTR ? -errno : 0;
    changes--;
    return error;
}

void file_close_locked(int *fd) {
    if (is_tracked(*fd))
        (void)flock(*fd, LOCK_UN);
    (void)file_close(fd);
}

int file_lock(int fd, int operation, uint64_t deadline_ns) {
    while (flock(fd, operation | LOCK_NB) < 0) {
        int error = errno;
        if (operation == LOCK_SH && (error == ENOSYS || error == EOPNOTSUPP))
            return 0;
        if (error != EWOULDBLOCK || monotonic_ns() >= deadline_ns)
            return -error;
        sleep_ns(NS_PER_MS);
    }
    return 0;
}

static bool is_over_limit(uint64_t size) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur;
}

int file_write(int fd, const void *data, size_t size, uint64_t offset) {
    return is_over_limit(offset + size) ? -EFBIG : -pwrite_all(fd, data, size, offset);
}

int file_write_pieces(int fd, const struct iovec *pieces, size_t count, uint64_t offset) {
    uint64_t end = offset;
    for (size_t i = 0; i < count; i++)
        end += pieces[i].iov_len;
    if (is_over_limit(end))
        return -EFBIG;
    ssize_t written = pwritev(fd, pieces, (int)count, (off_t)offset);
    if (written < 0 && errno != EINTR)
        return -errno;

    uint64_t reached = offset + (uint64_t)MAX(written, 0);
    int error = 0;
    for (size_t i = 0; i < count && !error; offset += pieces[i++].iov_len)
        if (offset + pieces[i].iov_len > reached)
            error = -pwrite_all(fd, pieces[i].iov_base, pieces[i].iov_len, offset);
    return error;
}

bool file_is_in_memory(int fd) {
    struct statfs system;
    return fstatfs(fd, &system) == 0 &&
           (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

int file_sync(int fd) {
    return fsync(fd) < 0 && errno != EINVAL ? -errno : 0;
}

int folder_each(int folder, int (*visit)(void *context, const char *name), void *context) {
    if (folder < 0)
        return 0;
    /* A descriptor of its own has a position of its own; a DIR would hide it from a child. */
    AUTO_FILE int fd = file_open(folder, ".", O_RDONLY | O_DIRECTORY);
    int error = -fd;
    while (fd >= 0) {
        struct dirent64 batch[16];
        ssize_t size = getdents64(fd, batch, sizeof batch);
        if (size <= 0) {
            error = size ? errno : 0;
            break;
        }
        for (ssize_t offset = 0; offset < size;) {
            const struct dirent64 *entry = (const void *)((const char *)batch + offset);
            offset += entry->d_reclen;
            bool is_dots = strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0;
            int result = is_dots ? 0 : visit(context, entry->d_name);
            if (result)
                return result;
        }
    }
    return error && error != ENOENT ? fail_errno(error, "cannot list a folder of the store") : 0;
}

int folder_make(int parent, const char *path) {
    AUTO_FREE char *partial = strdup(path);
    if (!partial)
        return -ENOMEM;
    for (size_t end = 1; end <= strlen(path); end++) {
        if (path[end] != '/' && path[end] != '\0')
            continue;
        partial[end] = '\0';
        if (faccessat(parent, partial, F_OK, 0) < 0 &&
            mkdirat(parent, partial, 0700 | extra_mode) < 0 && errno != EEXIST)
            return -errno;
        partial[end] = path[end];
    }
    return 0;
}

int folder_open_nofollow(int parent, const char *name) {
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

struct removal {
    int parent;
    unsigned levels_left;
};

/* By descriptor, since another user may own a part of it, and could swap a folder for a link. */
static int remove_tree(void *context, const char *name) {
    const struct removal *at = context;
    AUTO_CLOSE int folder = -1;
    if (at->levels_left) {
        folder = folder_open_nofollow(at->parent, name);
        (void)folder_each(folder, remove_tree, &(struct removal){folder, at->levels_left - 1});
    }
    (void)unlinkat(at->parent, name, folder < 0 ? 0 : AT_REMOVEDIR);
    return 0;
}

void folder_remove(int parent, const char *name) {
    KEEPING_FAILURE((void)remove_tree(&(struct removal){parent, REMOVAL_DEPTH_MAX}, name));
}

uint64_t folder_space(int folder) {
    struct statvfs status;
    if (fstatvfs(folder, &status) < 0 || status.f_blocks == 0)
        return UINT64_MAX;
    return (geteuid() == 0 ? status.f_bfree : status.f_bavail) * status.f_frsize;
}
