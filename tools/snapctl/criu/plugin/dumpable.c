/* A copy's threads take their credentials one by one. If the caller could trace the first, it could
 * write the memory of those that are still privileged. So a confined restore makes each process
 * undumpable from then on, and this undoes that when all are done. */
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>

#define SYSCALL_STOP (SIGTRAP | 0x80)
#define SYSCALL_INSTRUCTION 0x050f

/* The vDSO has one, for clocks that it cannot read. Gives 0 if there is none. */
static uint64_t find_syscall_instruction(pid_t pid) {
    char path[32], *line = NULL;
    uint64_t at = 0, end = 0;
    (void)snprintf(path, sizeof path, "/proc/%d/maps", pid);
    FILE *maps = fopen(path, "re");
    for (size_t capacity = 0; maps && !end && getline(&line, &capacity, maps) > 0;) {
        char *rest;
        at = strtoull(line, &rest, 16);
        if (strstr(line, " [vdso]\n") && !strchr(line, '/'))
            end = strtoull(rest + 1, NULL, 16);
    }
    free(line);
    if (maps)
        (void)fclose(maps);
    const char *own = (const char *)getauxval(AT_SYSINFO_EHDR);
    const char *found = own && end ? memmem(own, end - at, "\x0f\x05", 2) : NULL;
    at += (uint64_t)(found - own);
    return found && (uint16_t)ptrace(PTRACE_PEEKTEXT, pid, at, NULL) == SYSCALL_INSTRUCTION ? at
                                                                                            : 0;
}

/* To its entry into the call, and its exit. A process that was dumped while stopped has that signal
 * waiting, which it gets again. */
static void run_call(pid_t pid) {
    int status, held = 0;
    for (int stops = 0; stops < 2 && ptrace(PTRACE_SYSCALL, pid, NULL, NULL) == 0 &&
                        waitpid(pid, &status, __WALL) == pid && WIFSTOPPED(status);) {
        stops += WSTOPSIG(status) == SYSCALL_STOP;
        held = WSTOPSIG(status) == SIGSTOP ? SIGSTOP : held;
    }
    if (held)
        (void)kill(pid, held);
}

__attribute__((visibility("default"))) int cr_plugin_resume_devices_late(int pid);

/* CRIU calls this for each process, when all threads have their credentials and none has run. */
int cr_plugin_resume_devices_late(int pid) {
    struct user_regs_struct own, borrowed;
    uint64_t mask, all = UINT64_MAX, instruction = find_syscall_instruction(pid);
    if (!instruction || ptrace(PTRACE_GETREGS, pid, NULL, &own) < 0 ||
        ptrace(PTRACE_GETSIGMASK, pid, sizeof mask, &mask) < 0)
        return -ENOTSUP;
    borrowed = own;
    borrowed.rip = instruction;
    borrowed.orig_rax = (uint64_t)-1;
    borrowed.rax = SYS_prctl;
    borrowed.rdi = PR_SET_DUMPABLE;
    borrowed.rsi = 1;
    if (ptrace(PTRACE_SETSIGMASK, pid, sizeof all, &all) == 0 &&
        ptrace(PTRACE_SETREGS, pid, NULL, &borrowed) == 0)
        run_call(pid);
    (void)ptrace(PTRACE_SETREGS, pid, NULL, &own);
    (void)ptrace(PTRACE_SETSIGMASK, pid, sizeof mask, &mask);
    return 0;
}
