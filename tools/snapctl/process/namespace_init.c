#include "tools/snapctl/process/namespace_init.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/snapctl/base/mount_namespace.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/own_thread.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/criu/confinement.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/process/locks.h"

/* The places in argv. It gets CRIU's descriptors, and then its socket and its surroundings. */
enum {
    WORD_CRIU = 1,
    WORD_ROOT,
    WORD_LAST_PID,
    WORD_FD_COUNT,
    WORD_STORE,
    WORD_TAG,
    WORD_CONFINED,
    WORD_COUNT
};

int init_start(struct init *init, struct rpc_session *session, int folder, pid_t root,
               const struct init_surroundings *surroundings) {
    AUTO_FREE char *criu = NULL;
    pid_t last_pid;
    int ends[2];
    TRY(criu_find(&criu));
    TRY(image_edit_last_pid(folder, &last_pid));
    if (root == 1)
        TRY(image_edit_new_pid_namespace(folder));
    TRY(process_make_socket_pair(getpid(), ends));
    init->socket = ends[0];
    AUTO_CLOSE int theirs = ends[1];

    size_t count = session->fd_count;
    AUTO_FREE int *fds = allocate(count + 3, sizeof *fds);
    memcpy(fds, session->fds, count * sizeof *fds);
    fds[count] = theirs;
    fds[count + 1] = surroundings->mount_namespace;
    fds[count + 2] = surroundings->claim;
    struct short_text numbers[] = {number_text((uint64_t)root), number_text((uint64_t)last_pid),
                                   number_text(count)};
    const char *const words[] = {INIT_NAME,
                                 criu,
                                 numbers[0].text,
                                 numbers[1].text,
                                 numbers[2].text,
                                 surroundings->store ?: "",
                                 surroundings->tag ?: "",
                                 caller ? "confined" : "",
                                 NULL};
    TRY(spawn(&(struct spawn){"/proc/self/exe", words, session->log, fds,
                              count + 2 + (surroundings->claim >= 0), .as_an_init = true},
              &init->pid));
    rpc_drop_descriptors(session);
    return 0;
}

int init_await_confined(const struct init *init) {
    return recv(init->socket, &(char){0}, 1, 0) == 1
               ? 0
               : fail(OUTCOME_FAILED, "the copy's init could not take the caller's rights");
}

int init_find_root(const struct init *init, pid_t root, pid_t *ret_pid) {
    AUTO_FREE pid_t *children = process_children(init->pid);
    struct process child;
    for (const pid_t *pid = children; *pid; pid++) {
        if (process_read(*pid, &child) == 0 && child.inner_pid == root) {
            *ret_pid = *pid;
            return 0;
        }
    }
    return fail(OUTCOME_FAILED, "cannot find the copy in /proc, which must be that of snapctl's "
                                "own PID namespace");
}

/* Only a process in the namespace can mount it. */
static int mount_proc_beside(void *context) {
    AUTO_CLOSE int root = pid_open(*(pid_t *)context);
    if (unshare(CLONE_FS) < 0 || setns(root, CLONE_NEWNS | CLONE_NEWPID) < 0)
        return fail_errno(errno, "cannot enter the copy's namespaces");
    int status = 0;
    pid_t child = _Fork();
    if (child == 0)
        _exit(mount_proc() < 0 ? errno : 0);
    if (child > 0)
        (void)TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    if (child < 0 || status)
        return fail_errno(status ? WEXITSTATUS(status) : errno, "cannot mount /proc for the copy");
    return 0;
}

int init_mount_inner_proc(const struct init *init) {
    pid_t root;
    TRY(init_find_root(init, 1, &root));
    return run_on_own_thread(mount_proc_beside, &root);
}

/* Anyone can give a process that name, so it must be our own user's. */
struct init_settings init_settings_of(pid_t pid) {
    struct init_settings settings = {0};
    struct process process = {.parent = pid};
    while (process.inner_pid != 1 || !process_is_snapctl(process.pid))
        if (process_read(process.parent, &process) < 0)
            return settings;
    AUTO_FCLOSE FILE *file = process.uid == geteuid() ? process_open(process.pid, "cmdline") : NULL;
    AUTO_FREE char *word = NULL;
    for (size_t place = 0, capacity = 0; file && getdelim(&word, &capacity, '\0', file) > 0 &&
                                         (place || strcmp(word, INIT_NAME) == 0);
         place++) {
        if (place == WORD_CRIU)
            COPY_TEXT(settings.criu, word);
        else if (place == WORD_STORE)
            COPY_TEXT(settings.store, word);
        else if (place == WORD_TAG)
            COPY_TEXT(settings.tag, word);
    }
    return settings;
}

/* The line gives the call that the process sleeps in, and its arguments. Returns -1 or a
 * descriptor. */
static int awaited_lock(pid_t pid) {
    AUTO_FREE char *line = process_find_line(pid, "syscall", " 0x");
    char *rest = line;
    long number = line ? strtol(line, &rest, 10) : -1;
    int fd = line ? (int)strtol(rest, &rest, 16) : -1;
    long command = line ? strtol(rest, NULL, 16) : 0;
    bool waits = number == SYS_fcntl && (command == F_SETLKW || command == F_OFD_SETLKW);
    return waits || number == SYS_flock ? fd : -1;
}

int init_check_locks(const struct init *init) {
    CLEANUP(process_list_free) struct process_list all = {0};
    TRY(process_list_read(&all));
    for (const struct process *process = all.items; process < all.items + all.count; process++) {
        int fd = process->state == 'S' && process_is_under(&all, process, init->pid)
                     ? awaited_lock(process->pid)
                     : -1;
        if (fd < 0)
            continue;
        char path[PATH_MAX] = "";
        (void)!readlink(process_path(process->pid, "fd/%d", fd).text, path, sizeof path - 1);
        return lock_refuse(path);
    }
    return 0;
}

int init_root_status(const struct init *init) {
    int status;
    return recv(init->socket, &status, sizeof status, 0) == sizeof status ? status : SIGKILL;
}

void init_let_go(struct init *init) {
    (void)send(init->socket, "", 1, MSG_NOSIGNAL);
    init->pid = 0;
}

void init_close(struct init *init) {
    if (init->pid && init->handle >= 0) {
        (void)syscall(SYS_pidfd_send_signal, init->handle, SIGKILL, NULL, 0);
        (void)TEMP_FAILURE_RETRY(poll(&(struct pollfd){init->handle, POLLIN, 0}, 1, -1));
    } else if (init->pid) {
        (void)kill(init->pid, SIGKILL);
        (void)TEMP_FAILURE_RETRY(waitpid(init->pid, NULL, 0));
    }
    close_pointed(&init->handle);
    init->pid = 0;
    close_pointed(&init->socket);
}

/* The host does not see this /proc. */
static int set_up_namespace(int mount_namespace, const char *last_pid) {
    if (setns(mount_namespace, CLONE_NEWNS) < 0 || mount_proc() < 0)
        return fail_errno(errno, "cannot mount /proc for the copy");
    if (strcmp(last_pid, "1") == 0)
        return 0;
    AUTO_CLOSE int fd = open("/proc/sys/kernel/ns_last_pid", O_WRONLY | O_CLOEXEC);
    int error = fd < 0 ? errno : pwrite_all(fd, last_pid, strlen(last_pid), 0);
    return error ? fail_errno(error, "cannot keep the copy's pids free") : 0;
}

/* The caller may then kill it. It must not trace it, since it has none of the caller's filters. */
static int become_caller(int mounts, int socket) {
    struct confinement wanted;
    const struct credentials *its = &wanted.credentials;
    TRY(enter_mount_namespace(mounts));
    if (pread_all(CONFINEMENT_FD, &wanted, sizeof wanted, 0) || setgroups(0, NULL) < 0 ||
        setresgid(its->gid, its->gid, its->gid) < 0 || setresuid(its->uid, its->uid, 0) < 0 ||
        prctl(PR_SET_DUMPABLE, 0) < 0 || setresuid(its->uid, its->uid, its->uid) < 0 ||
        send(socket, "", 1, MSG_NOSIGNAL) < 0)
        return fail_errno(errno, "cannot take the caller's rights");
    return 0;
}

/* A confined CRIU starts from the host's files. */
static int start_criu(char **argv, int fd_count, pid_t *ret_pid) {
    bool is_confined = *argv[WORD_CONFINED];
    int socket = SPAWN_FIRST_FD + fd_count, mounts = socket + 1;
    AUTO_CLOSE int host = is_confined ? open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC) : -1;
    TRY(set_up_namespace(mounts, argv[WORD_LAST_PID]));
    if (is_confined)
        TRY(enter_mount_namespace(host));
    AUTO_FREE int *fds = allocate((size_t)fd_count, sizeof *fds);
    for (int i = 0; i < fd_count; i++)
        fds[i] = SPAWN_FIRST_FD + i;
    struct spawn how = {argv[WORD_CRIU], NULL, STDERR_FILENO, fds, .fd_count = (size_t)fd_count};
    TRY(rpc_start_criu(how, is_confined, ret_pid));
    close_pointed(&host);
    if (is_confined)
        TRY(become_caller(mounts, socket));
    for (int i = 0; i < fd_count; i++)
        close_pointed(&fds[i]);
    return 0;
}

/* Returns whether to go on. A CRIU that is killed may leave children that never end. */
static bool collect(pid_t root, pid_t *criu, int socket) {
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0) {
        if (pid == root)
            (void)send(socket, &status, sizeof status, MSG_NOSIGNAL);
        if (pid == *criu && WIFSIGNALED(status))
            return false;
        if (pid == *criu)
            *criu = 0;
    }
    return pid == 0;
}

int init_main(int argc, char **argv) {
    if (argc != WORD_COUNT || getpid() != 1)
        return OUTCOME_USAGE;
    pid_t root = (pid_t)strtol(argv[WORD_ROOT], NULL, 10);
    int fd_count = (int)strtol(argv[WORD_FD_COUNT], NULL, 10), socket = SPAWN_FIRST_FD + fd_count;
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGCHLD);
    (void)sigprocmask(SIG_BLOCK, &endings, NULL);
    pid_t criu = 0;
    if (start_criu(argv, fd_count, &criu) < 0) {
        print_error(failure_text());
        return OUTCOME_FAILED;
    }

    struct pollfd fds[] = {{signalfd(-1, &endings, SFD_NONBLOCK), POLLIN, 0}, {socket, POLLIN, 0}};
    while (collect(root, &criu, fds[1].fd)) {
        (void)poll(fds, COUNT_OF(fds), -1);
        (void)!read(fds[0].fd, &(struct signalfd_siginfo){0}, sizeof(struct signalfd_siginfo));
        if (fds[1].revents && recv(socket, &(char){0}, 1, 0) != 1)
            return OUTCOME_FAILED;
        if (fds[1].revents)
            close_pointed(&fds[1].fd);
    }
    return 0;
}
