#include "tools/snapctl/dump/carriage.h"

#include <linux/major.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tools/snapctl/criu/enter.h"
#include "tools/snapctl/host/launch.h"
#include "tools/snapctl/print/output.h"

#define ANONYMOUS "anon_inode:"
#define TUN_MINOR 200
#define FORKED_WITHOUT_EXEC 0x40
#define LISTED_MAX 8

static int refuse(const struct holding *holding, const char *remedy) {
    AUTO_FREE char *how =
        holding->fd < 0
            ? must(strdup(holding->fd == HELD_AS_MAPPING ? "a mapping" : "its working directory"))
            : text_format("descriptor %d", holding->fd);
    return fail(OUTCOME_REFUSED, "CRIU cannot carry %s, which process %d holds as %s; %s",
                holding->target, holding->process->pid, how, remedy);
}

static int check_anonymous(const struct holding *holding) {
    static const char *const carried[] = {"[eventfd]", "[eventpoll]", "[signalfd]", "[timerfd]",
                                          "inotify",   "[fanotify]",  "[pidfd]"};
    const char *kind = holding->target + strlen(ANONYMOUS);
    for (size_t i = 0; i < COUNT_OF(carried); i++)
        if (strcmp(kind, carried[i]) == 0)
            return 0;
    return refuse(holding, strcmp(kind, "[io_uring]") == 0
                               ? "turn io_uring off, which for libuv, uvloop and Node.js is "
                                 "UV_USE_IO_URING=0"
                               : "have the program close it before the dump");
}

static int check_socket(const struct holding *holding) {
    int domain = holding_socket_option(holding, SO_DOMAIN);
    bool is_ip = domain == AF_INET || domain == AF_INET6;
    int protocol = is_ip ? holding_socket_option(holding, SO_PROTOCOL) : 0;
    if (protocol == IPPROTO_MPTCP || protocol == IPPROTO_SCTP)
        return refuse(holding, "use plain TCP in place of MPTCP or SCTP");
    if (is_ip || domain < 0 || domain == AF_UNIX || domain == AF_NETLINK || domain == AF_PACKET)
        return 0;
    return refuse(holding, "it is not an IP, Unix, netlink or packet socket, so close it first");
}

static bool is_carried_device(const struct holding *holding) {
    unsigned major = holding->status.stx_rdev_major;
    bool is_terminal = major == TTY_MAJOR || major == TTYAUX_MAJOR ||
                       major - UNIX98_PTY_SLAVE_MAJOR < UNIX98_PTY_MAJOR_COUNT;
    if (holding->fd == HELD_AS_MAPPING)
        return strcmp(holding->target, "/dev/zero") == 0;
    return S_ISCHR(holding->status.stx_mode) &&
           (major == MEM_MAJOR || is_terminal ||
            (major == MISC_MAJOR && holding->status.stx_rdev_minor == TUN_MINOR));
}

static int check_holding(const struct holding *holding) {
    mode_t mode = holding->status.stx_mode;
    if (text_starts_with(holding->target, ANONYMOUS))
        return check_anonymous(holding);
    if (S_ISSOCK(mode) && holding->fd >= 0)
        return check_socket(holding);
    if (holding->deleted && text_starts_with(holding->target, "/SYSV"))
        return refuse(holding, "use POSIX shared memory in place of System V's");
    if (holding->deleted && S_ISDIR(mode))
        return refuse(holding, "that folder has been deleted, so have the program leave it");
    if ((S_ISCHR(mode) || S_ISBLK(mode)) && !is_carried_device(holding) &&
        !holding_is_gpu_device(holding))
        return refuse(holding, "have the program close that device before the dump; for gdrcopy "
                               "and InfiniBand, set NCCL_GDRCOPY_ENABLE=0 and NCCL_IB_DISABLE=1");
    return 0;
}

static bool is_member(const struct job *job, pid_t pid) {
    for (size_t i = 0; i < job->count; i++)
        if (job->members[i].process.pid == pid)
            return true;
    return false;
}

static bool maps(const struct tree *tree, const struct process *process, const char *name) {
    for (const struct holding *holding = tree->holdings; holding < tree_end(tree); holding++)
        if (holding->process == process && strstr(holding->target, name))
            return true;
    return false;
}

/* The ninth field of its stat; the second is a name, which may hold anything. */
static bool is_forked_without_exec(pid_t pid) {
    AUTO_FREE char *line = process_find_line(pid, "stat", ") ");
    const char *field = line ? strrchr(line, ')') : NULL;
    for (int number = 2; field && number < 9; number++)
        field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}

/* CUDA does not work in a forked worker, and under the library it would be a member if it had
 * started its own. So the devices that it holds are its parent's, unless it draws. */
static bool only_inherits(const struct tree *tree, const struct process *process) {
    return is_forked_without_exec(process->pid) && maps(tree, process, "/" LIBRARY_NAME) &&
           !maps(tree, process, "/libnvidia-glcore") && !maps(tree, process, "/libnvidia-eglcore");
}

/* One that has started CUDA since the members were found. */
static bool answers(const struct process *process) {
    AUTO_CLOSE int fd = -1;
    return process_connect(process, 0, &fd) < 0 || fd >= 0;
}

/* Only the process that opened the GPU through CUDA can have the driver close it. */
static int check_gpu_holders(const struct tree *tree, const struct job *job, bool parked) {
    const struct holding *first = NULL;
    const struct process *judged = NULL;
    unsigned count = 0;
    failure_set("%s", "");
    for (const struct holding *holding = tree->holdings; holding < tree_end(tree); holding++) {
        if (!holding_is_gpu_device(holding) || holding->process == judged)
            continue;
        judged = holding->process;
        if (is_member(job, judged->pid)
                ? !parked
                : only_inherits(tree, judged) && !(parked && answers(judged)))
            continue;
        first = first ? first : holding;
        if (count++ < LISTED_MAX)
            failure_set("%s%s%d", failure_text(), count > 1 ? ", " : "", judged->pid);
    }
    if (!first)
        return 0;
    return fail(OUTCOME_REFUSED,
                "%s is held open by process%s %s%s, and CRIU cannot carry it; end whatever uses "
                "NVML alone (a monitor), OpenGL, or CUDA without gpusnap, and start workers with "
                "spawn or forkserver",
                first->target, count > 1 ? "es" : "", failure_text(),
                count > LISTED_MAX ? " and more" : "");
}

static int check_process(const struct process *process) {
    static const char key[] = "TracerPid:";
    if (process->pid == getpid())
        return fail(OUTCOME_REFUSED, "snapctl is itself among the processes to dump; name the "
                                     "program's pid, not that of the shell above it");
    AUTO_FREE char *line = process_find_line(process->pid, "status", key);
    long tracer = line ? strtol(line + strlen(key), NULL, 10) : 0;
    if (tracer)
        return fail(OUTCOME_REFUSED, "process %d is being traced by process %ld; detach that first",
                    process->pid, tracer);
    AUTO_FREE char *filtered = process_find_line(process->pid, "status", "Seccomp:\t2");
    if (filtered && prctl(PR_GET_SECCOMP) > 0)
        return fail(OUTCOME_REFUSED,
                    "process %d has a seccomp filter, which CRIU cannot lift while it is under one "
                    "itself; in a container, use `--security-opt seccomp=unconfined`",
                    process->pid);
    return 0;
}

int carriage_check(const struct tree *tree, const struct job *job, bool parked) {
    if (!parked) { /* afterwards, CRIU is the tracer */
        TRY(enter_check(tree->processes.items));
        for (size_t i = 0; i < tree->processes.count; i++)
            TRY(check_process(&tree->processes.items[i]));
    }
    for (const struct holding *holding = tree->holdings; holding < tree_end(tree); holding++)
        TRY(check_holding(holding));
    return check_gpu_holders(tree, job, parked);
}
