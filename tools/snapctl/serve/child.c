#include "tools/snapctl/serve/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"

static int kept = -1;
static int own_channel = -1; /* in a child */

void handle_signal(int handle, int signal) {
    if (handle >= 0)
        (void)syscall(SYS_pidfd_send_signal, handle, signal, NULL, 0);
}

struct child child_new(void (*ready)(void *owner, struct watch *channel), void *owner,
                       struct timer *timer) {
    return (struct child){{-1, 0, ready, owner, timer}, -1};
}

void children_keep(int fd) {
    kept = fd;
}

/* A client that serve closes must not stay open here. Programs get these standard streams. */
static bool keep_only(int channel) {
    own_channel = channel;
    int last = MAX(channel, kept);
    for (int fd = SPAWN_FIRST_FD; fd < last; fd++)
        if (fd != channel && fd != kept)
            (void)close(fd);
    closefrom(last + 1);
    AUTO_CLOSE int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    return dup2(nothing, STDIN_FILENO) >= 0 &&
           (!output_is_json() || dup2(STDERR_FILENO, STDOUT_FILENO) >= 0);
}

/* SIGINT and SIGTERM stay blocked in the child, so that those who wait are still served. */
int child_start(struct child *child, void (*work)(void *context), void *context) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(errno, "cannot start a process");
    (void)fflush(stdout);
    pid_t pid = spawn_fork();
    if (pid == 0) {
        if (keep_only(ends[1]))
            work(context);
        _exit(0);
    }
    close_pointed(&ends[1]);
    child->handle = pid < 0 ? -1 : pid_open(pid);
    if (child->handle < 0) {
        int error = pid < 0 ? -pid : errno;
        if (pid > 0)
            (void)kill(pid, SIGKILL);
        close_pointed(&ends[0]);
        return fail_errno(error, "cannot start a process");
    }
    child->channel.fd = ends[0];
    watch_for(&child->channel, EPOLLIN);
    return 0;
}

void child_reply(const void *reply, size_t size, const struct fd_list *fd_list) {
    (void)control_send(own_channel, reply, size, fd_list, 0);
}

struct child_outcome child_outcome(int result) {
    struct child_outcome outcome = {.result = result};
    COPY_TEXT(outcome.text, failure_text());
    return outcome;
}

void child_reply_outcome(int result) {
    struct child_outcome outcome = child_outcome(result);
    child_reply(&outcome, sizeof outcome, NULL);
}

bool child_read(struct child *child, void *ret_reply, size_t size, struct fd_list *ret_fd_list) {
    return control_receive(child->channel.fd, ret_reply, size, ret_fd_list, 0) == (ssize_t)size;
}

int child_read_outcome(struct child *child, void *ret_reply, size_t size,
                       struct fd_list *ret_fd_list) {
    const struct child_outcome *outcome = ret_reply;
    if (!child_read(child, ret_reply, size, ret_fd_list))
        return fail(OUTCOME_FAILED, "the process that was at work on it was killed, or crashed");
    return outcome->result < 0 ? fail(-outcome->result, "%s", outcome->text) : outcome->result;
}

void child_end(struct child *child, int signal) {
    handle_signal(child->handle, signal);
    close_pointed(&child->handle);
    watch_close(&child->channel);
}
