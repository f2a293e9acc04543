#include "tools/snapctl/process/preflight.h"

#include <linux/major.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/criu/enter_namespaces.h"
#include "tools/snapctl/process/nvml_close.h"

#define ANONYMOUS "anon_inode:"
#define TUN_MINOR 200
#define FORKED_WITHOUT_EXEC 0x40

/* A process that has since ended, or run another program, was seen half gone. */
static bool is_still_held(const struct file_ref *ref) {
    return access(ref->link, F_OK) == 0 &&
           access(process_path(ref->process->pid, "exe").text, F_OK) == 0;
}

static int refuse(const struct file_ref *ref, const char *remedy) {
    if (!is_still_held(ref))
        return 0;
    AUTO_FREE char *how =
        ref->fd < 0
            ? must(strdup(ref->fd == HELD_AS_MAPPING ? "a mapping" : "its working directory"))
            : text_format("descriptor %d", ref->fd);
    return fail(OUTCOME_REFUSED, "CRIU cannot carry %s, which process %d holds as %s; %s",
                ref->target, ref->process->pid, how, remedy);
}

static int check_anonymous(const struct file_ref *ref) {
    static const char *const supported[] = {"[eventfd]", "[eventpoll]", "[signalfd]", "[timerfd]",
                                            "inotify",   "[fanotify]",  "[pidfd]"};
    const char *kind = ref->target + strlen(ANONYMOUS);
    for (size_t i = 0; i < COUNT_OF(supported); i++)
        if (strcmp(kind, supported[i]) == 0)
            return 0;
    return refuse(ref, "have the program close it before the dump");
}

static int check_socket(const struct file_ref *ref) {
    int domain = file_ref_socket_option(ref, SO_DOMAIN);
    bool is_ip = domain == AF_INET || domain == AF_INET6;
    int protocol = is_ip ? file_ref_socket_option(ref, SO_PROTOCOL) : 0;
    if (protocol == IPPROTO_MPTCP || protocol == IPPROTO_SCTP)
        return refuse(ref, "use plain TCP in place of MPTCP or SCTP");
    if (is_ip || domain < 0 || domain == AF_UNIX || domain == AF_NETLINK || domain == AF_PACKET)
        return 0;
    return refuse(ref, "it is not an IP, Unix, netlink or packet socket, so close it first");
}

static bool is_supported_device(const struct file_ref *ref) {
    unsigned major = ref->status.stx_rdev_major;
    bool is_terminal = major == TTY_MAJOR || major == TTYAUX_MAJOR ||
                       major - UNIX98_PTY_SLAVE_MAJOR < UNIX98_PTY_MAJOR_COUNT;
    if (ref->fd == HELD_AS_MAPPING)
        return strcmp(ref->target, "/dev/zero") == 0;
    return S_ISCHR(ref->status.stx_mode) &&
           (major == MEM_MAJOR || is_terminal ||
            (major == MISC_MAJOR && ref->status.stx_rdev_minor == TUN_MINOR));
}

static int check_file_ref(const struct file_ref *ref) {
    mode_t mode = ref->status.stx_mode;
    if (text_starts_with(ref->target, ANONYMOUS))
        return check_anonymous(ref);
    if (S_ISSOCK(mode) && ref->fd >= 0)
        return check_socket(ref);
    if (ref->deleted && text_starts_with(ref->target, "/SYSV"))
        return refuse(ref, "use POSIX shared memory in place of System V's");
    if (ref->deleted && S_ISDIR(mode))
        return refuse(ref, "that folder has been deleted, so have the program leave or close it");
    if ((S_ISCHR(mode) || S_ISBLK(mode)) && !is_supported_device(ref) &&
        !file_ref_is_gpu_device(ref))
        return refuse(ref,
                      "have the program close and unmap that device before the dump; for NCCL, set "
                      "NCCL_GDRCOPY_ENABLE=0, NCCL_IB_DISABLE=1 and NCCL_NET_PLUGIN=none");
    return 0;
}

static bool is_library(const struct file_ref *ref) {
    return strstr(ref->target, "/" LIBRARY_NAME);
}

static bool is_graphics(const struct file_ref *ref) {
    return strstr(ref->target, "/libnvidia-glcore") || strstr(ref->target, "/libnvidia-eglcore");
}

/* The ninth field of its stat; the second is a name, which may hold anything. */
static bool is_forked_without_exec(pid_t pid) {
    AUTO_FREE char *line = process_find_line(pid, "stat", ") ");
    const char *field = line ? strrchr(line, ')') : NULL;
    for (int number = 2; field && number < 9; number++)
        field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}

/* One that has started CUDA since the members were found. */
static bool answers(const struct process *process) {
    AUTO_CLOSE int fd = -1;
    return process_connect(process, 0, &fd) < 0 || fd >= 0;
}

/* CRIU cannot dump the GPU's devices. By the time it is parked, a member has had the driver close
 * them, and any other process has closed NVML. A forked worker still has its parent's, which a
 * restore opens anew. */
static int check_gpu_holder(const struct tree *tree, const struct job *job,
                            const struct process *process, bool parked) {
    const struct file_ref *device = tree_find(tree, process, file_ref_is_gpu_device);
    bool is_member = job_has_member(job, process->pid);
    if (!device)
        return 0;
    if (tree_find(tree, process, is_graphics))
        return refuse(device, "it draws with OpenGL or Vulkan, so end it before the dump");
    if (!tree_find(tree, process, is_library))
        return refuse(device, "it runs without gpusnap, so start it with `snapctl run`");
    int nvml = is_member ? NVML_UNUSED : nvml_check(tree, process);
    if (nvml < 0 || (!parked && (is_member || nvml != NVML_UNUSED)))
        return MIN(nvml, 0);
    if (!is_member && parked && (nvml == NVML_OPEN || answers(process)))
        return fail(OUTCOME_RETRY, "process %d began to use the GPU during the dump", process->pid);
    if (is_forked_without_exec(process->pid))
        return 0;
    if (is_member && nvml_check(tree, process) != NVML_UNUSED)
        return fail(OUTCOME_RETRY, "process %d opened NVML during the dump", process->pid);
    return refuse(device, "neither CUDA nor NVML opened it, so have the program close it");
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

int preflight_check(const struct tree *tree, const struct job *job, bool parked) {
    if (!parked) { /* afterwards, CRIU is the tracer */
        TRY(namespaces_check(tree->processes.items));
        for (size_t i = 0; i < tree->processes.count; i++)
            TRY(check_process(&tree->processes.items[i]));
    }
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        TRY(check_file_ref(ref));
    for (size_t i = 0; i < tree->processes.count; i++)
        TRY(check_gpu_holder(tree, job, &tree->processes.items[i], parked));
    return 0;
}
