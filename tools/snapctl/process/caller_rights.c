#include "tools/snapctl/process/caller_rights.h"

#include <errno.h>
#include <linux/magic.h>
#include <linux/major.h>
#include <netinet/in.h>
#include <unistd.h>

#include "common/base/endpoint.h"
#include "common/base/host_limits.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/own_thread.h"
#include "tools/snapctl/base/preload.h"

#define LAST_HARMLESS_MINOR 9 /* /dev/urandom; /dev/kmsg comes after it */
#define HIGHEST_USER_PRIORITY 6
#define UNKNOWN_KIND "a descriptor of an unknown kind"

struct tracing {
    pid_t pid;
    bool has_agreed; /* its tree was started under the library, which is enough for Yama */
};

/* The kernel gives the answer, for each thread, since each has credentials of its own. */
static int try_tracing(void *context) {
    const struct tracing *tracing = context;
    pid_t pid = tracing->pid;
    AUTO_LISTING struct listing threads = listing_read(AT_FDCWD, process_path(pid, "task").text);
    for (int i = 0; i < threads.count; i++) {
        const char *thread = threads.entries[i]->d_name;
        AUTO_CLOSE int fd =
            tracing->has_agreed
                ? open(process_path(pid, "task/%s/exe", thread).text, O_PATH | O_CLOEXEC)
                : open(process_path(pid, "task/%s/mem", thread).text, O_RDONLY | O_CLOEXEC);
        if (fd >= 0 || errno == ENOENT || errno == ESRCH)
            continue;
        struct process now = {0};
        bool has_ended = process_read((pid_t)strtol(thread, NULL, 10), &now) < 0 ||
                         (now.state == 'Z' && now.uid == caller->credentials.uid);
        if (!has_ended)
            return fail(OUTCOME_REFUSED,
                        "you may not trace process %d, so the agent does not dump it: it is "
                        "another user's or group's, has capabilities, or is not dumpable",
                        pid);
    }
    return 0;
}

int rights_check_process(pid_t pid, pid_t root) {
    if (!caller)
        return 0;
    AUTO_FREE char *library = process_find_line(root, "maps", "/" LIBRARY_NAME);
    TRY(as_caller_alone(try_tracing, &(struct tracing){pid, library != NULL}));
    /* It may have made new ones since we took its mounts, or its pid may have come round again. */
    if (pid == root && (!process_shares(pid, "ns/user") ||
                        !is_same_file(process_path(pid, "ns/mnt").text,
                                      descriptor_path(caller_mount_namespace()).text)))
        return fail(OUTCOME_REFUSED, "process %d has changed its namespaces during the dump", pid);
    char label[LABEL_BYTES];
    label_read(pid, label);
    if (*label && strcmp(label, caller->label) != 0)
        return fail(OUTCOME_REFUSED,
                    "process %d has the security label %s, and you have %s; dump it from under "
                    "its own",
                    pid, label, caller->label);
    return caller_check_no_shortage();
}

static int option_of(int socket, int level, int option) {
    int value = 0;
    (void)getsockopt(socket, level, option, &value, &(socklen_t){sizeof value});
    return value;
}

static int read_first_open_port(void *ret_port) {
    char text[16];
    host_read("/proc/sys/net/ipv4", "ip_unprivileged_port_start", text, sizeof text);
    *(long *)ret_port = strtol(text, NULL, 10);
    return 0;
}

/* A restore would fail on the first two, and CRIU would set the others for anyone. */
static const char *socket_privilege(const struct file_ref *ref) {
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    union {
        struct sockaddr any;
        struct sockaddr_storage storage;
    } own = {0}, peer;
    (void)getsockname(fd, &own.any, &(socklen_t){sizeof own});
    int type = option_of(fd, SOL_SOCKET, SO_TYPE);
    if (own.any.sa_family == AF_INET || own.any.sa_family == AF_INET6) {
        long first_port = 0, port = endpoint_of(&own).port;
        if (type == SOCK_STREAM && getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) == 0)
            return NULL; /* a copy gets another in its place */
        (void)process_run_in_network(ref->process->pid, read_first_open_port, &first_port);
        if (type == SOCK_RAW || (port && port < first_port))
            return type == SOCK_RAW ? "a raw socket" : "a socket on a privileged port";
    }
    if (option_of(fd, SOL_SOCKET, SO_MARK) || option_of(fd, IPPROTO_IP, IP_TRANSPARENT) ||
        (unsigned)option_of(fd, SOL_SOCKET, SO_PRIORITY) > HIGHEST_USER_PRIORITY)
        return "a socket with a privileged option";
    int family = option_of(fd, SOL_SOCKET, SO_DOMAIN); /* none if it has just been closed */
    /* It would keep CRIU's capabilities, so the kernel would obey what a setuid program is led to
     * write to it. */
    if (family == AF_NETLINK)
        return "a netlink socket";
    return !family || family == AF_UNIX || family == AF_INET || family == AF_INET6 ? NULL
                                                                                   : UNKNOWN_KIND;
}

/* Such files judge by the capabilities of whoever opened them, or are another process's memory. */
static const char *file_privilege(const struct file_ref *ref) {
    const struct statx *status = &ref->status;
    if (S_ISCHR(status->stx_mode) || S_ISBLK(status->stx_mode))
        return file_ref_is_terminal(ref) || file_ref_is_gpu_device(ref) ||
                       (S_ISCHR(status->stx_mode) && status->stx_rdev_major == MEM_MAJOR &&
                        status->stx_rdev_minor <= LAST_HARMLESS_MINOR)
                   ? NULL
                   : "a privileged device";
    if (*ref->target != '/')
        return S_ISFIFO(status->stx_mode) || file_ref_is_known_anonymous(ref) ? NULL : UNKNOWN_KIND;
    if (ref->deleted && strcmp(ref->target, "/dev/zero") == 0)
        return "a descriptor of shared memory";
    if (file_ref_magic(ref) == PROC_SUPER_MAGIC &&
        (ref->foreign || ref->writable || !(status->stx_mode & S_IROTH)))
        return "a file in /proc that not everyone may open so";
    if (strcmp(basename(ref->target), "config") == 0 && file_ref_magic(ref) == SYSFS_MAGIC)
        return "the configuration of a device";
    return NULL;
}

static const char *privilege(const struct file_ref *ref) {
    return S_ISSOCK(ref->status.stx_mode) ? socket_privilege(ref) : file_privilege(ref);
}

/* CRIU would read what waits in it, and write that again. */
static int try_both_ends(void *ref) {
    const char *link = ((const struct file_ref *)ref)->link;
    return faccessat(AT_FDCWD, link, file_ref_rights(ref), AT_EACCESS) < 0 && errno == EACCES
               ? fail(OUTCOME_REFUSED, "it cannot be opened")
               : 0;
}

static int check_held(struct file_ref *ref) {
    mode_t mode = ref->status.stx_mode;
    const char *what = privilege(ref);
    if (S_ISFIFO(mode) && *ref->target == '/' && as_caller_alone(try_both_ends, ref) < 0)
        what = "a named pipe that you may not both read and write";
    if (!what)
        return 0;
    return fail(OUTCOME_REFUSED,
                "process %d holds %s (%s), which the agent gives to no copy; have the program "
                "close it before the dump",
                ref->process->pid, what, ref->target);
}

/* Root may have opened it for the program. A restore could not, and the dump would be of no use. */
static int try_paths(void *context) {
    const struct tree *tree = context;
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        bool is_stream = ref->fd >= 0 && ref->fd <= STDERR_FILENO && ref->writable;
        bool is_named = S_ISDIR(ref->status.stx_mode) || S_ISREG(ref->status.stx_mode);
        if (ref->fd >= 0 && S_ISDIR(ref->status.stx_mode) &&
            path_is_under(ref->target, caller->images))
            continue; /* a store that we have lent to the library, or to a snapctl */
        if (is_named && !is_stream && !ref->deleted && *ref->target == '/' &&
            faccessat(AT_FDCWD, ref->target, file_ref_rights(ref), AT_EACCESS) < 0 &&
            errno == EACCES)
            return fail(OUTCOME_REFUSED,
                        "process %d holds %s, which you may not open, so a copy could not have it",
                        ref->process->pid, ref->target);
    }
    return 0;
}

void rights_check_tree(const struct tree *tree, bool is_frozen, struct causes *causes) {
    const struct process *root = tree->processes.items;
    for (size_t i = 0; caller && i < tree->processes.count; i++)
        causes_add(causes, rights_check_process(root[i].pid, root->pid));
    if (!caller || causes->result < 0) /* what another's process holds is not to be told */
        return;
    for (struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (ref->fd != HELD_AS_MAPPING)
            causes_add(causes, check_held(ref));
    if (!is_frozen)
        causes_add(causes, as_caller(try_paths, (void *)tree));
    causes_add(causes, caller_check_no_shortage());
}

static bool is_callers_stream(const struct file_ref *ref) {
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(caller->streams); i++)
        found |= is_same_file(ref->link, descriptor_path(caller->streams[i]).text);
    return found && (S_ISCHR(ref->status.stx_mode) || S_ISSOCK(ref->status.stx_mode));
}

/* For a root that is pid 1, CRIU mounts the copy's /proc once more, with nothing hidden. Each
 * process has yet to close one descriptor of that. A second would be the program's to keep. */
static bool is_crius_proc(const struct file_ref *ref) {
    AUTO_FREE char *first = text_format("%s/1/ns/pid", ref->link);
    return ref->fd >= 0 && ref->foreign &&
           is_same_file(first, process_path(ref->process->pid, "ns/pid").text);
}

/* CRIU opens it before anything in the copy's /proc is hidden. */
static bool is_hidden(const struct file_ref *ref) {
    return path_is_under(ref->target, "/proc") && !file_ref_proc_pid(ref) &&
           file_ref_magic(ref) == PROC_SUPER_MAGIC &&
           !is_same_file(ref->link, process_path(ref->process->pid, "root%s", ref->target).text);
}

static int do_nothing(void *unused) {
    (void)unused;
    return 0;
}

static int start_a_thread(void *unused) {
    return run_on_own_thread(do_nothing, unused);
}

/* The kernel counts the copy's threads as the caller's, but has not held CRIU to the limit, and
 * does not tell the count. So two more are started, under a limit that has room for just those. */
static int check_task_limit(void) {
    rlim_t most = caller->credentials.limits[RLIMIT_NPROC].rlim_max;
    struct rlimit own;
    if (most == RLIM_INFINITY || getrlimit(RLIMIT_NPROC, &own) < 0)
        return 0;
    rlim_t trial = MIN(most + 2, own.rlim_max);
    (void)setrlimit(RLIMIT_NPROC, &(struct rlimit){trial, own.rlim_max});
    int result = as_caller_alone(start_a_thread, NULL);
    (void)setrlimit(RLIMIT_NPROC, &own);
    return result < 0 ? fail(OUTCOME_REFUSED, "the copy's threads would take you past `ulimit -u`; "
                                              "end some of your processes")
                      : 0;
}

int rights_check_copy(pid_t init, pid_t root) {
    CLEANUP(tree_free) struct tree tree = {0};
    if (!caller)
        return 0;
    TRY(tree_read_copy(init, root, &tree));
    const struct process *excused = NULL;
    for (const struct file_ref *ref = tree.refs; ref < tree_end(&tree); ref++) {
        const char *what = privilege(ref) ?: is_hidden(ref) ? "what is hidden from you" : NULL;
        if (!what || is_callers_stream(ref))
            continue;
        if (tree.processes.items->inner_pid != 1 || excused == ref->process || !is_crius_proc(ref))
            return fail(OUTCOME_REFUSED, "the copy would hold %s (%s)", what, ref->target);
        excused = ref->process;
    }
    TRY(caller_check_no_shortage());
    return check_task_limit();
}
