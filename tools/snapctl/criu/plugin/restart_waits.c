/* Stopping a thread interrupts the system call that it waits in. CRIU makes most such calls again,
 * but fails with EINTR those that the kernel would have continued from its own notes, as nanosleep,
 * poll and a futex's timed wait, and leaves those that have failed already, as epoll_wait. So they
 * are wound back here before CRIU reads the registers, which serves the original and its
 * copies alike. Only CRIU can do that, because it is the tracer. */
#include <dirent.h>
#include <errno.h>
#include <sys/ptrace.h>
#include <sys/user.h>

#include "common/protocol/thread_signal.h"
#include "tools/snapctl/criu/plugin/confine.h"
#include "tools/snapctl/criu/plugin/keep_filters.h"

/* The kernel's results for an interrupted call, which only a tracer sees. */
#define ERESTARTSYS 512
#define ERESTARTNOHAND 514
#define ERESTART_RESTARTBLOCK 516

#define CODE_SEGMENT_64 0x33
#define SYSCALL_BYTES 2

/* Returns whether the library has to see to the thread's call. */
static bool restart_wait(pid_t pid, pid_t thread) {
    struct user_regs_struct registers;
    if (ptrace(PTRACE_GETREGS, thread, NULL, &registers) < 0 || registers.cs != CODE_SEGMENT_64)
        return false;
    long call = (long)registers.orig_rax, error = -(long)registers.rax;
    /* CRIU winds this back itself, but past a signal for the process that should end it. */
    if (call >= 0 && error == ERESTARTSYS)
        return thread == pid;
    if (call < 0 || call == SYS_close || /* the descriptor is gone, whatever close returns */
        (error != EINTR && error != ERESTARTNOHAND && error != ERESTART_RESTARTBLOCK))
        return false;
    /* After an earlier stop, only the library knows which call it was. */
    if (call == SYS_restart_syscall)
        return true;
    registers.rax = registers.orig_rax;
    registers.rip -= SYSCALL_BYTES;
    return ptrace(PTRACE_SETREGS, thread, NULL, &registers) == 0;
}

/* The processes whose main thread was waiting. */
static struct waiter {
    pid_t pid;
    struct waiter *next;
} * waiters;

static void tell_library(pid_t pid, pid_t thread) {
    (void)thread_signal_send(pid, thread, 0);
    struct waiter *waiter = thread == pid ? malloc(sizeof *waiter) : NULL;
    if (waiter) {
        *waiter = (struct waiter){pid, waiters};
        waiters = waiter;
    }
}

__attribute__((visibility("default"))) int cr_plugin_checkpoint_devices(int pid);
__attribute__((visibility("default"))) void cr_plugin_fini(void);

/* CRIU calls this for each process, as soon as it has stopped them all. */
int cr_plugin_checkpoint_devices(int pid) {
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    if (!threads)
        return -errno;
    bool has_library = thread_signal_is_caught(pid), can_go_on = true;
    for (const struct dirent *entry; (entry = readdir(threads));) {
        pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);
        if (thread && restart_wait(pid, thread) && has_library)
            tell_library(pid, thread);
        if (thread && confinement.keeps_filters)
            can_go_on = can_go_on && keep_filters(thread);
    }
    (void)closedir(threads);
    return can_go_on ? 0 : -EPERM;
}

/* CRIU calls this just before it lets them go. A signal that has come meanwhile would have ended
 * the main thread's wait, as Python counts on, but now goes to whichever thread runs first. */
void cr_plugin_fini(void) {
    while (waiters) {
        struct waiter *waiter = waiters;
        uint64_t pending = process_signal_set(waiter->pid, "ShdPnd:");
        if (pending)
            (void)thread_signal_send(waiter->pid, waiter->pid, pending);
        waiters = waiter->next;
        free(waiter);
    }
}
