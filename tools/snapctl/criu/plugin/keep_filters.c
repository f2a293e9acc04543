/* CRIU lifts a program's filters while it runs its own code there. That code is in the program's
 * memory, so a caller who is under a filter could have any call made in its place. */
#include "tools/snapctl/criu/plugin/keep_filters.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "tools/snapctl/criu/plugin/confine.h"

#define CALL(name)                                                                                 \
    { #name, SYS_##name }

/* Those of CRIU's parasite, and of starting and ending it. */
static const struct call {
    const char *name;
    int number;
} calls[] = {
    CALL(arch_prctl),
    CALL(brk),
    CALL(capget),
    CALL(close),
    CALL(connect),
    CALL(fcntl),
    CALL(getgroups),
    CALL(getitimer),
    CALL(getpgid),
    CALL(getpid),
    CALL(getresgid),
    CALL(getresuid),
    CALL(getsid),
    CALL(gettid),
    CALL(ioctl),
    CALL(membarrier),
    CALL(memfd_create),
    CALL(mmap),
    CALL(mprotect),
    CALL(munmap),
    CALL(open),
    CALL(prctl),
    CALL(readlinkat),
    CALL(recvfrom),
    CALL(recvmsg),
    CALL(rt_sigaction),
    CALL(rt_sigreturn),
    CALL(sendmsg),
    CALL(sendto),
    CALL(setfsgid),
    CALL(setfsuid),
    CALL(shutdown),
    CALL(sigaltstack),
    CALL(socket),
    CALL(timer_getoverrun),
    CALL(timer_gettime),
    CALL(umask),
    CALL(vmsplice),
    CALL(write),
};

/* It knows the instructions that libseccomp uses. The kernel has checked the program's bounds. */
static bool allows(const struct sock_filter *at, int number) {
    union {
        struct seccomp_data call;
        uint32_t words[sizeof(struct seccomp_data) / sizeof(uint32_t)];
    } data = {{.nr = number, .arch = AUDIT_ARCH_X86_64, .args = {AF_UNIX}}};
    for (uint32_t value = 0;; at++) {
        switch (at->code) {
        case BPF_LD | BPF_W | BPF_ABS:
            value = data.words[at->k / sizeof value];
            break;
        case BPF_ALU | BPF_AND:
            value &= at->k;
            break;
        case BPF_JMP:
            at += at->k;
            break;
        case BPF_JMP | BPF_JEQ:
            at += value == at->k ? at->jt : at->jf;
            break;
        case BPF_JMP | BPF_JGE:
            at += value >= at->k ? at->jt : at->jf;
            break;
        case BPF_JMP | BPF_JGT:
            at += value > at->k ? at->jt : at->jf;
            break;
        case BPF_JMP | BPF_JSET:
            at += value & at->k ? at->jt : at->jf;
            break;
        default:
            return at->code == BPF_RET && (at->k == SECCOMP_RET_ALLOW || at->k == SECCOMP_RET_LOG);
        }
    }
}

bool keep_filters(pid_t thread) {
    static struct sock_filter program[BPF_MAXINSNS];
    long index = 0;
    for (; ptrace(PTRACE_SECCOMP_GET_FILTER, thread, index, program) > 0; index++) {
        for (const struct call *call = calls; call < calls + COUNT_OF(calls); call++) {
            if (!allows(program, call->number)) {
                (void)fprintf(stderr, "Error (plugin): " FILTER_PROBLEM " %s\n", call->name);
                return false;
            }
        }
    }
    AUTO_FREE char *mode = index ? NULL : status_line(thread, "Seccomp:\t1"); /* the strict one */
    return !mode && ptrace(PTRACE_SETOPTIONS, thread, 0, PTRACE_O_TRACESYSGOOD) == 0;
}
