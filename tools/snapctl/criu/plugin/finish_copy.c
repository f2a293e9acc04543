/* A copy's threads are privileged until they take their credentials, one by one. So the restore of
 * a user's program leaves out three things, which this makes up for when all are done.
 *
 * A process is not dumpable, or the user could trace its first thread, and write the memory of
 * the others. No thread has its rseq area, where the program can name an address for the kernel
 * to jump to whenever it preempts that thread. And no signal has its handler: CRIU blocks signals
 * through glibc, which leaves out two, and unblocks them all in a process that is to be a zombie.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <unistd.h>

#include "tools/snapctl/base/inject.h"
#include "tools/snapctl/criu/plugin/confine.h"

#define SYSCALL_INSTRUCTION 0x050f

/* The vDSO has one, for clocks that it cannot read. Gives 0 if there is none. */
static uint64_t find_syscall_instruction(pid_t pid) {
    char *line = NULL;
    uint64_t at = 0, end = 0;
    FILE *maps = fdopen(proc_open(pid, "maps"), "r");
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

/* Leaves the thread as it was. */
static bool run_call(pid_t thread, uint64_t instruction, struct system_call call) {
    struct user_regs_struct own, borrowed;
    uint64_t mask, all = UINT64_MAX;
    if (!instruction || ptrace(PTRACE_GETREGS, thread, NULL, &own) < 0 ||
        ptrace(PTRACE_GETSIGMASK, thread, sizeof mask, &mask) < 0)
        return false;
    borrowed = own;
    borrowed.rip = instruction;
    borrowed.orig_rax = (uint64_t)-1;
    bool is_done = ptrace(PTRACE_SETSIGMASK, thread, sizeof all, &all) == 0 &&
                   ptrace(PTRACE_SETREGS, thread, NULL, &borrowed) == 0 &&
                   inject_call(thread, call) == 0;
    (void)ptrace(PTRACE_SETREGS, thread, NULL, &own);
    (void)ptrace(PTRACE_SETSIGMASK, thread, sizeof mask, &mask);
    return is_done;
}

/* CRIU's working directory is the image's folder. */
static bool read_withheld(pid_t thread, struct withheld *ret_withheld) {
    AUTO_FREE char *ids = status_line(thread, "NSpid:");
    char name[32];
    if (!ids)
        return false;
    (void)snprintf(name, sizeof name, WITHHELD_FILE,
                   (unsigned)strtoul(strrchr(ids, '\t'), NULL, 10));
    int fd = open(name, O_RDONLY | O_CLOEXEC);
    bool is_read = fd >= 0 && read(fd, ret_withheld, sizeof *ret_withheld) == sizeof *ret_withheld;
    (void)close(fd);
    return is_read;
}

static bool swap_with_memory(pid_t thread, uint64_t address, struct raw_action *action) {
    for (size_t at = 0; at < sizeof *action; at += sizeof(long)) {
        long ours, theirs;
        memcpy(&ours, (char *)action + at, sizeof ours);
        errno = 0;
        theirs = ptrace(PTRACE_PEEKDATA, thread, address + at, NULL);
        if (errno || ptrace(PTRACE_POKEDATA, thread, address + at, ours) < 0)
            return false;
        memcpy((char *)action + at, &theirs, sizeof theirs);
    }
    return true;
}

/* It borrows the top of the thread's stack, since there may be no room beyond. */
static bool set_handler(pid_t thread, uint64_t instruction, int signal, struct raw_action action) {
    struct user_regs_struct own;
    return ptrace(PTRACE_GETREGS, thread, NULL, &own) == 0 &&
           swap_with_memory(thread, own.rsp, &action) &&
           run_call(
               thread, instruction,
               (struct system_call){.number = SYS_rt_sigaction,
                                    .arguments = {signal, (long)own.rsp, 0, sizeof action.mask}}) &&
           swap_with_memory(thread, own.rsp, &action);
}

static bool finish_thread(pid_t thread, uint64_t instruction) {
    struct withheld its;
    if (!read_withheld(thread, &its))
        return false;
    for (int i = 0; i < SIGNAL_COUNT; i++)
        if (its.actions[i].handler && !set_handler(thread, instruction, i + 1, its.actions[i]))
            return false;
    struct system_call dumpable = {.number = SYS_prctl, .arguments = {PR_SET_DUMPABLE, 1}},
                       rseq = {.number = SYS_rseq,
                               .arguments = {(long)its.rseq.address, (long)its.rseq.size, 0,
                                             (long)its.rseq.signature}};
    return (!its.is_dumpable || run_call(thread, instruction, dumpable)) &&
           (!its.rseq.address || run_call(thread, instruction, rseq));
}

__attribute__((visibility("default"))) int cr_plugin_resume_devices_late(int pid);

/* CRIU calls this for each process, when all threads have their credentials and none has run. It
 * ignores a failure, and a thread that lacks its area would corrupt what it keeps for each CPU. */
int cr_plugin_resume_devices_late(int pid) {
    uint64_t instruction = find_syscall_instruction(pid);
    DIR *threads = fdopendir(proc_open(pid, "task"));
    bool is_whole = threads != NULL;
    for (const struct dirent *entry; is_whole && (entry = readdir(threads));)
        if (*entry->d_name != '.')
            is_whole = finish_thread((pid_t)strtol(entry->d_name, NULL, 10), instruction);
    if (threads)
        (void)closedir(threads);
    if (!is_whole) { /* and the copy's init then ends the rest */
        (void)kill(pid, SIGKILL);
        (void)raise(SIGKILL);
    }
    return 0;
}
