/* Preloaded, this fails, hangs or dies at the Nth allocation, file call or driver call that
 * libgpusnap or snapctl makes. The file in SABOTAGE says which. All who map it count together.
 * tests/e2e/sabotage.py writes it. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/protocol/helper_request.h"
#include "tests/programs/plugins/interpose.h"

enum kind {
    NOTHING,
    ALLOCATION,
    FILE_CALL,
    DRIVER_CALL
};
enum harm {
    ONCE,
    FROM_THEN_ON,
    DEATH,
    HANG
};

struct orders {
    _Atomic uint64_t kind, harm, nth, count;
};

static struct orders *_Atomic orders;
static const char *orders_path;
static _Atomic ino_t orders_namespace;
static uintptr_t code_start, code_size;

static int find_code(struct dl_phdr_info *object, size_t size, void *argument) {
    (void)size;
    (void)argument;
    const char *name = *object->dlpi_name ? object->dlpi_name : program_invocation_name;
    if (!strstr(basename(name), "libgpusnap") && strcmp(basename(name), "snapctl") != 0 &&
        strcmp(name, HELPER_NAME) != 0)
        return 0;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum;
         part++) {
        if (part->p_type == PT_LOAD && part->p_flags & PF_X) {
            code_start = object->dlpi_addr + part->p_vaddr;
            code_size = part->p_memsz;
        }
    }
    return 1;
}

static ino_t pid_namespace(void) {
    struct stat status = {0};
    (void)syscall(SYS_stat, "/proc/self/ns/pid", &status);
    return status.st_ino;
}

/* The file may come later: a restored copy would not share one that was mapped at its dump. */
static bool take_orders(void) {
    if (orders || !orders_path)
        return orders;
    int fd = (int)syscall(SYS_open, orders_path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return false;
    void *mapped = mmap(NULL, sizeof *orders, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        abort();
    (void)close(fd);
    orders_namespace = pid_namespace();
    orders = mapped;
    return true;
}

__attribute__((constructor)) static void report_for_duty(void) {
    if (dl_iterate_phdr(find_code, NULL))
        orders_path = getenv("SABOTAGE");
    (void)take_orders();
}

static bool strikes(enum kind kind, const void *caller) {
    if ((caller && (uintptr_t)caller - code_start >= code_size) || !take_orders() ||
        orders->kind != kind)
        return false;
    uint64_t count = ++orders->count;
    if (count != orders->nth && (count < orders->nth || orders->harm != FROM_THEN_ON))
        return false;
    if (orders_namespace != pid_namespace()) /* a copy's orders are those of its dump's moment */
        return false;
    if (orders->harm == DEATH)
        (void)kill(getpid(), SIGKILL);
    while (orders->harm == HANG) {
        if (orders->nth > count)
            return false;
        (void)usleep(1000);
    }
    errno = kind == ALLOCATION ? ENOMEM : EIO;
    return true;
}

#define STRIKES(kind) strikes(kind, __builtin_return_address(0))

/* The simulated driver asks at each call. The program itself makes none meanwhile. */
EXPORT bool simcuda_call_fails(void);
bool simcuda_call_fails(void) {
    return strikes(DRIVER_CALL, NULL);
}

/* dlsym() may allocate, so these two do without it. */
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);

EXPORT void *malloc(size_t size) {
    return STRIKES(ALLOCATION) ? NULL : __libc_malloc(size);
}

EXPORT void *calloc(size_t count, size_t size) {
    return STRIKES(ALLOCATION) ? NULL : __libc_calloc(count, size);
}

#define WRAP(kind, failure, type, name, parameters, ...)                                           \
    EXPORT type name parameters {                                                                  \
        return STRIKES(kind) ? (failure) : NEXT(name)(__VA_ARGS__);                                \
    }

WRAP(ALLOCATION, NULL, void *, reallocarray, (void *block, size_t count, size_t size), block, count,
     size)
WRAP(ALLOCATION, NULL, void *, aligned_alloc, (size_t step, size_t size), step, size)
WRAP(ALLOCATION, NULL, char *, strdup, (const char *text), text)
WRAP(ALLOCATION, NULL, char *, strndup, (const char *text, size_t size), text, size)
WRAP(ALLOCATION, MAP_FAILED, void *, mmap64,
     (void *at, size_t size, int access, int flags, int fd, off64_t offset), at, size, access,
     flags, fd, offset)
WRAP(ALLOCATION, EAGAIN, int, pthread_create,
     (pthread_t * thread, const pthread_attr_t *how, void *(*run)(void *), void *argument), thread,
     how, run, argument)

WRAP(FILE_CALL, -1, ssize_t, pread64, (int fd, void *to, size_t size, off64_t at), fd, to, size, at)
WRAP(FILE_CALL, -1, ssize_t, pwrite64, (int fd, const void *from, size_t size, off64_t at), fd,
     from, size, at)
WRAP(FILE_CALL, -1, ssize_t, pwritev64, (int fd, const struct iovec *from, int count, off64_t at),
     fd, from, count, at)
WRAP(FILE_CALL, -1, int, fsync, (int fd), fd)
WRAP(FILE_CALL, -1, int, flock, (int fd, int how), fd, how)
WRAP(FILE_CALL, -1, int, fstat64, (int fd, struct stat64 *status), fd, status)
WRAP(FILE_CALL, -1, int, mkdirat, (int at, const char *path, mode_t mode), at, path, mode)
WRAP(FILE_CALL, -1, int, unlinkat, (int at, const char *path, int flags), at, path, flags)
WRAP(FILE_CALL, -1, int, renameat, (int at, const char *from, int there, const char *to), at, from,
     there, to)
WRAP(FILE_CALL, NULL, DIR *, fdopendir, (int fd), fd)
WRAP(FILE_CALL, NULL, DIR *, opendir, (const char *path), path)
WRAP(FILE_CALL, NULL, struct dirent64 *, readdir64, (DIR * folder), folder)

EXPORT int openat64(int at, const char *path, int flags, ...) {
    return STRIKES(FILE_CALL) ? -1 : NEXT(openat64)(at, path, flags, MODE_AFTER(flags));
}
