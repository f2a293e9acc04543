#include "tools/snapctl/process/preflight.h"

#include <linux/major.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/causes.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/tmpdir.h"
#include "tools/snapctl/criu/enter_namespaces.h"
#include "tools/snapctl/process/caller_rights.h"
#include "tools/snapctl/process/interfaces.h"
#include "tools/snapctl/process/nvml_close.h"

#define MQUEUE_MAGIC 0x19800202
#define FORKED_WITHOUT_EXEC 0x40
#define CLOSE_IT "have the program close it before the dump"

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

static bool has_process(const struct tree *tree, pid_t pid, bool is_inner) {
    for (size_t i = 0; i < tree->processes.count; i++)
        if ((is_inner ? tree->processes.items[i].inner_pid : tree->processes.items[i].pid) == pid)
            return true;
    return false;
}

static int check_anonymous(const struct tree *tree, const struct file_ref *ref) {
    bool is_pidfd = strcmp(ref->target, ANONYMOUS "[pidfd]") == 0;
    pid_t pid = is_pidfd ? (pid_t)file_ref_info(ref, "Pid:") : 0;
    if (pid > 0 && !has_process(tree, pid, false))
        return refuse(ref, "it names a process outside the tree, so " CLOSE_IT);
    return file_ref_is_known_anonymous(ref) ? 0 : refuse(ref, CLOSE_IT);
}

/* A restore takes it again as the process's user. */
static bool has_anothers_lease(const struct file_ref *ref) {
    bool is_anothers = ref->fd >= 0 && S_ISREG(ref->status.stx_mode) && ref->process->uid != 0 &&
                       ref->process->uid != ref->status.stx_uid;
    AUTO_FREE char *line = is_anothers ? file_ref_info_line(ref, ": LEASE ") : NULL;
    return line;
}

static int check_socket(const struct file_ref *ref, bool parked) {
    int domain = file_ref_socket_option(ref, SO_DOMAIN);
    bool is_ip = domain == AF_INET || domain == AF_INET6;
    int protocol = is_ip ? file_ref_socket_option(ref, SO_PROTOCOL) : 0;
    if (protocol == IPPROTO_MPTCP || protocol == IPPROTO_SCTP)
        return refuse(ref, "use plain TCP in place of MPTCP or SCTP");
    AUTO_CLOSE int fd = protocol == IPPROTO_UDP ? file_ref_borrow(ref) : -1;
    if (fd >= 0 && socket_is_in_a_group(ref->process->pid, fd))
        return refuse(ref, "it has joined a multicast group, so " CLOSE_IT);
    if (parked && domain == AF_UNIX && file_ref_info(ref, "scm_fds:"))
        return fail(OUTCOME_RETRY,
                    "process %d has yet to receive a file that was sent to its descriptor %d; try "
                    "again when it has",
                    ref->process->pid, ref->fd);
    if (*ref->target != '/' && (is_ip || domain < 0 || domain == AF_UNIX || domain == AF_NETLINK))
        return 0;
    return refuse(ref, "it is not an IP, Unix or netlink socket, so " CLOSE_IT);
}

/* CRIU opens files before it makes threads, and a copy sees no process but its own. */
static int check_proc_file(const struct tree *tree, const struct file_ref *ref, pid_t pid) {
    const char *task = strstr(ref->target, "/task/");
    bool is_alive = access(process_path(ref->process->pid, "root/proc/%d", pid).text, F_OK) == 0;
    if (ref->fd < 0)
        return refuse(ref, "have the program leave that folder before the dump");
    if (task && strtol(task + strlen("/task/"), NULL, 10) != pid)
        return refuse(ref, "it is about a thread, so " CLOSE_IT);
    if (is_alive && pid != 1 && !has_process(tree, pid, true))
        return refuse(ref, "it is about a process outside the tree, so " CLOSE_IT);
    return 0;
}

static int check_signal_owner(const struct tree *tree, const struct file_ref *ref) {
    struct f_owner_ex owner = {0};
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    if (fcntl(fd, F_GETOWN_EX, &owner) < 0 || !owner.pid || has_process(tree, owner.pid, false))
        return 0;
    return refuse(ref,
                  "F_SETOWN has it signal a thread or a process outside the tree, so " CLOSE_IT);
}

static bool is_supported_device(const struct file_ref *ref) {
    if (ref->fd == HELD_AS_MAPPING)
        return strcmp(ref->target, "/dev/zero") == 0;
    return file_ref_is_terminal(ref) ||
           (S_ISCHR(ref->status.stx_mode) && ref->status.stx_rdev_major == MEM_MAJOR);
}

/* The library's lock on its last store, which it closes before it is parked. */
static bool may_be_stores_lock(const struct file_ref *ref) {
    AUTO_FREE char *line = file_ref_info_line(ref, "OFDLCK");
    return line;
}

static int check_file_ref(const struct tree *tree, const struct file_ref *ref, bool parked) {
    mode_t mode = ref->status.stx_mode;
    if (ref->fd > STDERR_FILENO && !file_ref_is_terminal(ref))
        TRY(check_signal_owner(tree, ref));
    if (text_starts_with(ref->target, ANONYMOUS))
        return check_anonymous(tree, ref);
    if (S_ISSOCK(mode) && ref->fd >= 0)
        return check_socket(ref, parked);
    if (file_ref_proc_pid(ref))
        return check_proc_file(tree, ref, file_ref_proc_pid(ref));
    if (ref->fd >= 0 && file_ref_magic(ref) == MQUEUE_MAGIC)
        return refuse(ref, "it is a POSIX message queue, so " CLOSE_IT);
    if (has_anothers_lease(ref))
        return refuse(ref, "it has a lease on that file of another user's, so " CLOSE_IT);
    if (ref->deleted && text_starts_with(ref->target, "/SYSV"))
        return refuse(ref, "use POSIX shared memory in place of System V's");
    if (ref->shared && file_ref_seals(ref) & F_SEAL_WRITE) /* CRIU could not seal it again */
        return refuse(ref, "it is sealed against writes, so map it with MAP_PRIVATE");
    if (ref->deleted && S_ISDIR(mode) && (parked || !may_be_stores_lock(ref)))
        return refuse(ref, "that folder has been deleted, so have the program leave or close it");
    if ((S_ISCHR(mode) || S_ISBLK(mode)) && !is_supported_device(ref) &&
        !file_ref_is_gpu_device(ref))
        return refuse(ref, "have the program close and unmap that device before the dump; for "
                           "NCCL, start it with `snapctl run --single-host`");
    return 0;
}

static bool is_library(const struct file_ref *ref) {
    return strstr(ref->target, "/" LIBRARY_NAME);
}

static bool is_graphics(const struct file_ref *ref) {
    return strstr(ref->target, "/libnvidia-glcore") || strstr(ref->target, "/libnvidia-eglcore");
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
    if (process_stat_field(process->pid, STAT_FLAGS) & FORKED_WITHOUT_EXEC)
        return 0;
    if (is_member && nvml_check(tree, process) != NVML_UNUSED)
        return fail(OUTCOME_RETRY, "process %d opened NVML during the dump", process->pid);
    return refuse(device, "neither CUDA nor NVML opened it, so have the program close it");
}

static int check_process(const struct process *process) {
    static const char key[] = "TracerPid:";
    if (process->pid == getpid() || (caller && process->pid == caller->pid))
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

/* CRIU either refuses such a tree, or dumps it and then cannot restore it. */
static int check_namespaces(const struct process *root, const struct process *process) {
    static const char *const kinds[] = {"mnt", "net",  "pid",    "ipc",
                                        "uts", "user", "cgroup", "time"};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        uint64_t own = process_namespace(process->pid, kinds[i]); /* which a zombie lacks */
        if (own && own != process_namespace(root->pid, kinds[i]))
            return fail(OUTCOME_REFUSED,
                        "process %d is in another %s namespace than process %d, which CRIU cannot "
                        "restore; dump a tree that lies within one, or end that process",
                        process->pid, kinds[i], root->pid);
    }
    return 0;
}

/* The library may still be using the scratch store of a dump that was cut short, which no caller
 * may open. Parking waits until it has let go of that. */
static void check_rights(const struct tree *tree, bool parked, struct causes *causes) {
    AUTO_FREE struct file_ref *refs = allocate(tree->count, sizeof *refs);
    struct tree own = {tree->processes, .refs = refs};
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (parked || !strstr(ref->target, "/" SCRATCH_PREFIX))
            refs[own.count++] = *ref;
    rights_check_tree(&own, parked, causes);
}

int preflight_check(const struct tree *tree, const struct job *job, bool parked) {
    const struct process *root = tree->processes.items, *end = root + tree->processes.count;
    struct causes causes = {0};
    check_rights(tree, parked, &causes);
    TRY(causes_result(&causes));
    if (!parked)
        causes_add(&causes, namespaces_check(root));
    for (const struct process *process = root; process < end; process++) {
        if (!parked) /* afterwards, CRIU is the tracer */
            causes_add(&causes, check_process(process));
        causes_add(&causes, check_namespaces(root, process));
        causes_add(&causes, check_gpu_holder(tree, job, process, parked));
    }
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        causes_add(&causes, check_file_ref(tree, ref, parked));
    return causes_result(&causes);
}
