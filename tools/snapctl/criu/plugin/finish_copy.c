/* A copy's threads are privileged until they take their credentials, one by one. So a confined
 * restore leaves out two things, which this makes up for when all are done.
 *
 * A process is not dumpable, or the caller could trace its first thread, and write the memory of
 * the others. And no thread has its rseq area, where the program can name an address for the kernel
 * to jump to whenever it preempts that thread. */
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
static bool register_rseq(pid_t thread, uint64_t instruction) {
    AUTO_FREE char *ids = status_line(thread, "NSpid:");
    char name[32];
    if (!ids)
        return false;
    (void)snprintf(name, sizeof name, RSEQ_FILE, (unsigned)strtoul(strrchr(ids, '\t'), NULL, 10));
    int fd = open(name, O_RDONLY | O_CLOEXEC);
    struct rseq_area area;
    bool is_read = fd >= 0 && read(fd, &area, sizeof area) == sizeof area;
    (void)close(fd);
    return is_read &&
           (!area.address ||
            run_call(thread, instruction,
                     (struct system_call){.number = SYS_rseq,
                                          .arguments = {(long)area.address, (long)area.size, 0,
                                                        (long)area.signature}}));
}

__attribute__((visibility("default"))) int cr_plugin_resume_devices_late(int pid);

/* CRIU calls this for each process, when all threads have their credentials and none has run. It
 * ignores a failure, and a thread that lacks its area would corrupt what it keeps for each CPU. */
int cr_plugin_resume_devices_late(int pid) {
    if (!confinement.restores)
        return -ENOTSUP;
    uint64_t instruction = find_syscall_instruction(pid);
    DIR *threads = fdopendir(proc_open(pid, "task"));
    bool is_whole = threads && run_call(pid, instruction,
                                        (struct system_call){.number = SYS_prctl,
                                                             .arguments = {PR_SET_DUMPABLE, 1}});
    for (const struct dirent *entry; is_whole && (entry = readdir(threads));)
        if (*entry->d_name != '.')
            is_whole = register_rseq((pid_t)strtol(entry->d_name, NULL, 10), instruction);
    if (threads)
        (void)closedir(threads);
    if (!is_whole) { /* and the copy's init then ends the rest */
        (void)kill(pid, SIGKILL);
        (void)raise(SIGKILL);
    }
    return 0;
}
