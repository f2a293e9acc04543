#include "tools/snapctl/criu/enter_namespaces.h"

#include <errno.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/base/inject.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/probe.h"

static bool is_foreign(pid_t target, const char *kind) {
    return process_namespace(target, kind) != process_namespace(getpid(), kind);
}

int namespaces_foreign(pid_t target) {
    static const struct {
        const char *name;
        int flag;
    } kinds[] = {
        {"pid", CLONE_NEWPID},   {"mnt", CLONE_NEWNS},  {"net", CLONE_NEWNET},
        {"ipc", CLONE_NEWIPC},   {"uts", CLONE_NEWUTS}, {"cgroup", CLONE_NEWCGROUP},
        {"time", CLONE_NEWTIME},
    };
    int flags = 0;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (is_foreign(target, kinds[i].name))
            flags |= kinds[i].flag;
    return flags;
}

/* As its own namespace sees it, a session that began outside has the id 0. */
static bool has_outer_session(pid_t pid) {
    AUTO_FREE char *line = process_find_line(pid, "status", "NSsid:");
    return line && strstr(line, "\t0\n");
}

static bool has_its_own_proc(const struct process *root) {
    return is_same_file(process_path(root->pid, "ns/pid").text,
                        process_path(root->pid, "root/proc/%d/ns/pid", root->inner_pid).text);
}

int namespaces_check(const struct process *root) {
    if (is_foreign(root->pid, "user"))
        return fail(OUTCOME_REFUSED,
                    "process %d is in another user namespace, which CRIU cannot work in; run it in "
                    "a container that is not rootless",
                    root->pid);
    if (has_outer_session(root->pid))
        return fail(OUTCOME_REFUSED,
                    "the session of process %d began outside its PID namespace, which CRIU cannot "
                    "dump; start the program with `setsid`",
                    root->pid);
    if (root->nested && !has_its_own_proc(root))
        return fail(OUTCOME_REFUSED,
                    "process %d has no /proc of its own PID namespace, which CRIU needs; mount one "
                    "there (`unshare --mount-proc`)",
                    root->pid);
    return 0;
}

static long call(pid_t child, long number, long first, long second) {
    return inject_call(child, (struct system_call){.number = number, .arguments = {first, second}});
}

static int detach(pid_t child, bool done, const char *what, pid_t target) {
    int error = errno;
    (void)ptrace(PTRACE_DETACH, child, 0, 0);
    return done ? 0 : fail_errno(error, "cannot give CRIU the %s of process %d", what, target);
}

int namespaces_enter(pid_t child, const struct process *target, int flags) {
    long pidfd = inject_seize(child) ? call(child, SYS_pidfd_open, target->inner_pid, 0) : -1;
    bool done = pidfd >= 0 && call(child, SYS_setns, pidfd, flags) == 0 &&
                call(child, SYS_close, pidfd, 0) == 0;
    return detach(child, done, "namespaces", target->pid);
}

int namespaces_enter_user(pid_t child, const struct process *target) {
    if ((target->uid == getuid() && target->gid == getgid()) ||
        criu_has_capability(CAP_SYS_RESOURCE))
        return 0;
    bool done = inject_seize(child) && call(child, SYS_setregid, target->gid, -1) == 0 &&
                call(child, SYS_setreuid, target->uid, -1) == 0;
    return detach(child, done, "user", target->pid);
}
