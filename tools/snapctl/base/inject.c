#include "tools/snapctl/base/inject.h"

#include <errno.h>
#include <linux/audit.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>

#define SYSCALL_STOP (SIGTRAP | 0x80)

/* Gives the signal that it has stopped for, 0 if it is for none, or -1. */
static int await_stop(pid_t thread) {
    int status;
    if (waitpid(thread, &status, __WALL) != thread || !WIFSTOPPED(status))
        return errno = ESRCH, -1;
    return status >> 16 ? 0 : WSTOPSIG(status);
}

bool inject_seize(pid_t thread) {
    int signal = -1;
    if (ptrace(PTRACE_SEIZE, thread, 0, PTRACE_O_TRACESYSGOOD) == 0 &&
        ptrace(PTRACE_INTERRUPT, thread, 0, 0) == 0 && (signal = await_stop(thread)) > 0)
        (void)kill(thread, signal);
    return signal >= 0;
}

/* Runs it to its next entry into a call, or exit from one. Signals meanwhile are added to `held`.
 */
static bool step(pid_t thread, sigset_t *held, struct user_regs_struct *ret_registers) {
    for (int signal = 0; signal != SYSCALL_STOP;) {
        if (ptrace(PTRACE_SYSCALL, thread, 0, 0) < 0 || (signal = await_stop(thread)) < 0)
            return false;
        if (signal == SIGSEGV || signal == SIGBUS || signal == SIGILL || signal == SIGFPE)
            return errno = EFAULT, false; /* it would come again for ever */
        if (signal && signal != SYSCALL_STOP)
            sigaddset(held, signal);
    }
    return ptrace(PTRACE_GETREGS, thread, 0, ret_registers) == 0;
}

/* A 32-bit call takes its arguments from other registers. */
static bool is_entering(pid_t thread) {
    struct __ptrace_syscall_info info = {0};
    (void)ptrace(PTRACE_GET_SYSCALL_INFO, thread, sizeof info, &info);
    errno = ENOEXEC;
    return info.op == PTRACE_SYSCALL_INFO_ENTRY && info.arch == AUDIT_ARCH_X86_64;
}

static bool set_options(pid_t thread, const struct system_call *call, long options) {
    return !call->lifts_filters ||
           ptrace(PTRACE_SETOPTIONS, thread, 0, PTRACE_O_TRACESYSGOOD | options) == 0;
}

static long replace_call(pid_t thread, const struct system_call *call, sigset_t *held) {
    struct user_regs_struct own, borrowed;
    if (!step(thread, held, &own) || !is_entering(thread))
        return -errno;
    borrowed = own;
    borrowed.orig_rax = call->number;
    borrowed.rdi = call->arguments[0];
    borrowed.rsi = call->arguments[1];
    borrowed.rdx = call->arguments[2];
    borrowed.r10 = call->arguments[3];
    borrowed.r8 = 0;
    own.rax = own.orig_rax;
    own.rip -= SYSCALL_INSTRUCTION_BYTES;
    bool is_done = set_options(thread, call, PTRACE_O_SUSPEND_SECCOMP) &&
                   ptrace(PTRACE_SETREGS, thread, 0, &borrowed) == 0 &&
                   step(thread, held, &borrowed) && ptrace(PTRACE_SETREGS, thread, 0, &own) == 0 &&
                   set_options(thread, call, 0);
    return is_done ? (long)borrowed.rax : -errno;
}

long inject_call(pid_t thread, struct system_call call) {
    sigset_t held;
    sigemptyset(&held);
    long result = replace_call(thread, &call, &held);
    for (int signal = 1; signal < NSIG; signal++)
        if (sigismember(&held, signal) == 1)
            (void)kill(thread, signal);
    errno = (int)-result;
    return result < 0 ? -1 : result;
}
