/* Preloaded into CRIU, this signals it at its Nth file call or ptrace call, and perhaps snapctl
 * too. It reads the same orders as saboteur.c, from tests/e2e/sabotage.py. */
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/programs/plugins/interpose.h"

enum kind {
    FILE_CALL = 4,
    PTRACE_CALL
};

static struct {
    uint64_t kind;
    uint32_t signal, strikes_snapctl;
    uint64_t nth, count;
} * orders;

__attribute__((constructor)) static void take_orders(void) {
    int fd = (int)syscall(SYS_open, getenv("SABOTAGE"), O_RDWR | O_CLOEXEC);
    orders = mmap(NULL, sizeof *orders, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (orders == MAP_FAILED)
        abort();
    (void)close(fd);
}

/* CRIU leads a session, and its children do not count. */
static void count_call(enum kind kind) {
    if (!orders || orders->kind != kind || getsid(0) != getpid() || ++orders->count != orders->nth)
        return;
    if (orders->strikes_snapctl)
        (void)kill(getppid(), (int)orders->signal);
    (void)kill(getpid(), (int)orders->signal);
}

EXPORT int openat64(int at, const char *path, int flags, ...) {
    count_call(FILE_CALL);
    return NEXT(openat64)(at, path, flags, MODE_AFTER(flags));
}

EXPORT ssize_t splice(int from, off64_t *from_at, int to, off64_t *to_at, size_t size,
                      unsigned flags) {
    count_call(FILE_CALL);
    return NEXT(splice)(from, from_at, to, to_at, size, flags);
}

EXPORT long ptrace(enum __ptrace_request request, ...) {
    va_list rest;
    va_start(rest, request);
    pid_t pid = va_arg(rest, pid_t);
    void *address = va_arg(rest, void *), *data = va_arg(rest, void *);
    va_end(rest);
    count_call(PTRACE_CALL);
    return NEXT(ptrace)(request, pid, address, data);
}
