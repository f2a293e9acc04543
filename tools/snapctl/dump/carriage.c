#include "tools/snapctl/dump/carriage.h"

#include <linux/major.h>
#include <netinet/in.h>
#include <unistd.h>

#include "tools/snapctl/criu/enter.h"
#include "tools/snapctl/print/output.h"

#define ANONYMOUS "anon_inode:"
#define TUN_MINOR 200
#define LISTED_MAX 8

static int refuse(const struct holding *holding, const char *remedy) {
    AUTO_FREE char *how =
        holding->fd < 0 ? must(strdup("a mapping")) : text_format("descriptor %d", holding->fd);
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
    return S_ISCHR(holding->status.stx_mode) &&
           (major == MEM_MAJOR || is_terminal ||
            (major == MISC_MAJOR && holding->status.stx_rdev_minor == TUN_MINOR));
}

static bool is_gpu_device(const struct holding *holding) {
    return S_ISCHR(holding->status.stx_mode) && strstr(holding->target, "nvidia");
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
    if ((S_ISCHR(mode) || S_ISBLK(mode)) && !is_carried_device(holding) && !is_gpu_device(holding))
        return refuse(holding, "have the program close that device before the dump; for gdrcopy "
                               "and InfiniBand, set NCCL_GDRCOPY_ENABLE=0 and NCCL_IB_DISABLE=1");
    return 0;
}

static bool is_member(const struct job *job, pid_t pid) {
    for (size_t i = 0; job && i < job->count; i++)
        if (job->members[i].process.pid == pid)
            return true;
    return false;
}

/* Only the process that opened the GPU through CUDA can have the driver close it. */
static int check_gpu_holders(const struct tree *tree, const struct job *unparked) {
    const struct holding *last = NULL;
    unsigned count = 0;
    failure_set("%s", "");
    for (const struct holding *holding = tree->holdings; holding < tree_end(tree); holding++) {
        if (!is_gpu_device(holding) || is_member(unparked, holding->process->pid) ||
            (last && last->process == holding->process))
            continue;
        last = holding;
        if (count++ < LISTED_MAX)
            failure_set("%s%s%d", failure_text(), count > 1 ? ", " : "", holding->process->pid);
    }
    if (!last)
        return 0;
    return fail(OUTCOME_REFUSED,
                "%s is held open by process%s %s%s, and CRIU cannot carry it. A worker that is "
                "forked after CUDA starts inherits it: start workers with spawn or forkserver. "
                "NVML, OpenGL and CUDA without gpusnap open it too",
                last->target, count > 1 ? "es" : "", failure_text(),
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
    return 0;
}

int carriage_check(const struct tree *tree, const struct job *unparked) {
    if (unparked) { /* afterwards, CRIU is the tracer */
        TRY(enter_check(tree->processes.items));
        for (size_t i = 0; i < tree->processes.count; i++)
            TRY(check_process(&tree->processes.items[i]));
    }
    for (const struct holding *holding = tree->holdings; holding < tree_end(tree); holding++)
        TRY(check_holding(holding));
    return check_gpu_holders(tree, unparked);
}
