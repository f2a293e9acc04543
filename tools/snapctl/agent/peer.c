#include "tools/snapctl/agent/peer.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/keyctl.h>
#include <linux/seccomp.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/agent/landlock.h"
#include "tools/snapctl/base/inject.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"

#ifndef SO_PEERPIDFD /* Linux 6.5 */
#define SO_PEERPIDFD 77
#endif

#define CGROUPS_FOLDER "/sys/fs/cgroup"
#define LIMIT_NAME_WIDTH 26 /* in /proc/PID/limits */

static const char *const namespace_names[PEER_NAMESPACE_COUNT] = {"pid", "net", "ipc", "uts"};

static int read_credentials(int connection, struct peer *peer) {
    struct credentials *its = &peer->caller.credentials;
    struct ucred ids;
    socklen_t size = sizeof its->groups;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &ids, &(socklen_t){sizeof ids}) < 0 ||
        getsockopt(connection, SOL_SOCKET, SO_PEERGROUPS, its->groups, &size) < 0)
        return fail_errno(errno, "the agent cannot learn your user and groups");
    peer->pid = ids.pid;
    its->uid = ids.uid;
    its->gid = ids.gid;
    its->group_count = size / sizeof *its->groups;
    if (!ids.pid)
        return fail(OUTCOME_REFUSED, "the agent cannot see your process; it must run in the host's "
                                     "PID namespace");
    if (!ids.uid) /* whom the permissions of the agent's own files would not keep out */
        return fail(OUTCOME_REFUSED, "the agent does not act for uid 0; run as another user");
    if (getsockopt(connection, SOL_SOCKET, SO_PEERPIDFD, &peer->caller.handle,
                   &(socklen_t){sizeof peer->caller.handle}) < 0)
        peer->caller.handle = errno == ENOPROTOOPT ? pid_open(ids.pid) : -1;
    return 0;
}

static rlim_t take_limit(char **text) {
    *text += strspn(*text, " ");
    rlim_t limit = **text == 'u' ? RLIM_INFINITY : strtoull(*text, NULL, 10);
    *text += strcspn(*text, " ");
    return limit;
}

/* prlimit() would take CAP_SYS_RESOURCE. The lines are in order, after a heading. */
static int read_limits(pid_t pid, struct rlimit limits[RLIM_NLIMITS]) {
    AUTO_FREE char *text = read_text_file(process_path(pid, "limits").text);
    char *rest = text;
    (void)strsep(&rest, "\n");
    for (int i = 0; i < RLIM_NLIMITS; i++) {
        char *line = strsep(&rest, "\n");
        if (!line || strlen(line) < LIMIT_NAME_WIDTH)
            return fail(OUTCOME_FAILED, "the agent cannot read your limits");
        line += LIMIT_NAME_WIDTH;
        limits[i].rlim_cur = take_limit(&line);
        limits[i].rlim_max = take_limit(&line);
    }
    return 0;
}

/* It may have run a setuid program since it connected, or be one. */
static int read_status(struct peer *peer) {
    struct credentials *its = &peer->caller.credentials;
    AUTO_FREE char *status = read_text_file(process_path(peer->pid, "status").text);
    AUTO_FREE char *ids = text_format(
        "\nUid:\t%1$u\t%1$u\t%1$u\t%1$u\nGid:\t%2$u\t%2$u\t%2$u\t%2$u\n", its->uid, its->gid);
    const char *bounding = strstr(status, "\nCapBnd:");
    struct process process;
    if (!strstr(status, ids) || !bounding || process_read(peer->pid, &process) < 0)
        return fail(OUTCOME_REFUSED, "your process has more than one user or group id");
    its->bounding_set = strtoull(bounding + strlen("\nCapBnd:"), NULL, 16);
    peer->caller.pid = process.inner_pid;
    return 0;
}

int peer_identify(int connection, struct peer *peer) {
    TRY(read_credentials(connection, peer));
    pid_t pid = peer->pid;
    for (size_t i = 0; i < PEER_NAMESPACE_COUNT; i++)
        TRY(open_trusted_namespace(pid, namespace_names[i], &peer->namespaces[i]));
    TRY(open_trusted_namespace(pid, "cgroup", &peer->caller.cgroup_namespace));
    TRY(read_status(peer));
    TRY(read_limits(pid, peer->caller.credentials.limits));
    label_read(pid, peer->caller.label);
    label_read(getpid(), peer->caller.own_label);
    peer->cgroups = read_text_file(process_path(pid, "cgroup").text);
    AUTO_FREE char *oom_score = read_text_file(process_path(pid, "oom_score_adj").text);
    COPY_TEXT(peer->oom_score, oom_score);
    peer->login = read_text_file(process_path(pid, "loginuid").text);
    peer->nice = getpriority(PRIO_PROCESS, (id_t)pid);
    peer->is_idle = (sched_getscheduler(pid) & ~SCHED_RESET_ON_FORK) == SCHED_IDLE;
    return sched_getaffinity(pid, sizeof peer->cpus, peer->cpus) < 0
               ? fail_errno(errno, "the agent cannot learn your CPUs")
               : 0;
}

/* Before Linux 6.5 our own pidfd was opened by a number, which another process may have had by
 * then. A caller can have a pidfd only of a process that it sees. */
int peer_confirm(const struct peer *peer, int sent_handle) {
    AUTO_FREE char *line =
        process_find_line(getpid(), short_text("fdinfo/%d", sent_handle).text, "Pid:");
    if (!line || strcmp(line, short_text("Pid:\t%d\n", peer->pid).text) != 0)
        return fail(OUTCOME_REFUSED, "the request is not from the process that has connected");
    return caller_check_alive(&peer->caller);
}

/* A copy's filter has no supervisor, so such a call fails. But the copy could add a filter with one
 * of its own, which would then answer for both. */
static json_t *filter_to_json(struct sock_filter *program, size_t count) {
    for (struct sock_filter *it = program; it < program + count; it++)
        if (it->code == BPF_RET && (it->k & SECCOMP_RET_ACTION_FULL) == SECCOMP_RET_USER_NOTIF)
            it->k = SECCOMP_RET_ERRNO | ENOSYS;
    return must(json_stringn_nocheck((char *)program, count * sizeof *program));
}

static int read_filters(struct peer *peer) {
    static struct sock_filter program[BPF_MAXINSNS];
    AUTO_FREE char *none = process_find_line(peer->pid, "status", "Seccomp:\t0\n");
    peer->caller.filters = json_array();
    if (none && text_starts_with(none, "Seccomp:"))
        return 0;
    for (long index = 0, count;
         (count = ptrace(PTRACE_SECCOMP_GET_FILTER, peer->pid, index, program)) > 0; index++)
        json_add(peer->caller.filters, filter_to_json(program, (size_t)count));
    return errno == ENOENT ? 0 : fail_errno(errno, "the agent cannot read your seccomp filters");
}

static int read_stopped(struct peer *peer) {
    TRY(caller_check_alive(&peer->caller)); /* or we have stopped another */
    TRY(read_filters(peer));
    return landlock_check(peer->pid);
}

int peer_read_sandbox(struct peer *peer) {
    if (!inject_seize(peer->pid))
        return fail(OUTCOME_REFUSED,
                    "the agent cannot stop your process, to learn its sandbox: %s; run it under "
                    "no debugger",
                    strerror(errno));
    int result = read_stopped(peer);
    (void)ptrace(PTRACE_DETACH, peer->pid, 0, 0);
    return result;
}

/* Our next child, or thread, must be in our own again. */
pid_t peer_fork_beside(const struct peer *peer) {
    AUTO_CLOSE int own = open("/proc/self/ns/pid", O_RDONLY | O_CLOEXEC);
    if (own < 0 || setns(peer->namespaces[PEER_PID_NAMESPACE], CLONE_NEWPID) < 0)
        return -1;
    pid_t child = fork();
    int error = errno;
    if (child != 0 && setns(own, CLONE_NEWPID) < 0)
        _exit(OUTCOME_FAILED);
    errno = error;
    return child;
}

static bool write_text(const char *path, const char *text) {
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CLOEXEC);
    return fd >= 0 && write(fd, text, strlen(text)) > 0;
}

char *cgroup_folder(char *line) {
    (void)strsep(&line, ":");
    const char *hierarchy = strsep(&line, ":") ?: "";
    if (text_starts_with(hierarchy, "name="))
        hierarchy += strlen("name=");
    if (!*hierarchy && access(CGROUPS_FOLDER "/cgroup.procs", F_OK) < 0)
        hierarchy = "unified";
    return text_format(CGROUPS_FOLDER "/%s%s", hierarchy, line ?: "");
}

static void join_cgroup(char *line) {
    AUTO_FREE char *folder = cgroup_folder(line), *path = text_format("%s/cgroup.procs", folder);
    (void)write_text(path, "0");
}

static int join_cgroups(const char *wanted) {
    AUTO_FREE char *before = read_text_file("/proc/self/cgroup"), *lines = must(strdup(wanted));
    for (char *rest = lines, *own = before, *line; (line = strsep(&rest, "\n"));)
        if (strcmp(line, strsep(&own, "\n") ?: "") != 0)
            join_cgroup(line);
    AUTO_FREE char *after = read_text_file("/proc/self/cgroup");
    return strcmp(after, wanted) == 0
               ? 0
               : fail(OUTCOME_REFUSED, "the agent cannot join your control groups; it needs the "
                                       "host's, writable, in " CGROUPS_FOLDER);
}

/* The audit log goes by it, and a process that has none may claim anyone's. */
static int take_login(const char *wanted) {
    AUTO_FREE char *own = read_text_file("/proc/self/loginuid");
    if (strcmp(own, wanted) == 0 || write_text("/proc/self/loginuid", wanted))
        return 0;
    return fail_errno(errno,
                      "the agent cannot take your login id; it must be started as a service");
}

/* Without the capability for it, we keep a priority that is lower than the caller's. */
int peer_join(const struct peer *peer) {
    TRY(join_cgroups(peer->cgroups));
    TRY(take_login(peer->login));
    /* Whoever inherits a keyring may use its keys, whatever their user. */
    if (syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL) < 0 && errno != ENOSYS)
        return fail_errno(errno, "the agent cannot leave its keyring");
    (void)write_text("/proc/self/oom_score_adj", peer->oom_score);
    (void)sched_setscheduler(0, peer->is_idle ? SCHED_IDLE : SCHED_OTHER, &(struct sched_param){0});
    (void)setpriority(PRIO_PROCESS, 0, peer->nice);
    rlim_t descriptors = peer->caller.credentials.limits[RLIMIT_NOFILE].rlim_max;
    (void)setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors, descriptors});
    if (sched_setaffinity(0, sizeof peer->cpus, peer->cpus) < 0)
        return fail_errno(errno, "the agent cannot take your CPUs");
    for (size_t i = PEER_PID_NAMESPACE + 1; i < PEER_NAMESPACE_COUNT; i++)
        if (setns(peer->namespaces[i], 0) < 0)
            return fail_errno(errno, "the agent cannot enter your %s namespace",
                              namespace_names[i]);
    return 0;
}
