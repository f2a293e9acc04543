#include "tools/snapctl/agent/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/store/files.h"
#include "tools/snapctl/agent/account.h"
#include "tools/snapctl/agent/worker.h"
#include "tools/snapctl/base/output.h"

#define BATCH_MAX 512 /* well within the usual limit on descriptors */
#define SHORTAGE_PAUSE_NS (10 * NS_PER_MS)

/* Whoever could write it could put another store, or another socket, in the place of ours. */
static int make_own_folder(const char *path, mode_t mode) {
    struct stat status;
    bool is_new = access(path, F_OK) < 0;
    int error = folder_make(AT_FDCWD, path);
    if (error || (is_new && chmod(path, mode) < 0) || stat(path, &status) < 0)
        return fail_errno(error ? -error : errno, "cannot make the folder %s", path);
    if (status.st_uid != 0 || status.st_mode & (S_IWGRP | S_IWOTH))
        return fail(OUTCOME_REFUSED, "others than root can write to %s; name a new folder", path);
    return 0;
}

/* It gets its name by a rename, so that during an upgrade callers always find one. */
int agent_listen(const struct agent_settings *settings, int *ret_socket) {
    struct sockaddr_un draft = {.sun_family = AF_UNIX};
    AUTO_FREE char *folder = must(strdup(settings->socket));
    struct stat old;
    (void)umask(022);
    store_files_make_readable();
    TRY(make_own_folder(dirname(folder), 0755));
    TRY(make_own_folder(settings->folder, 0700));
    if ((size_t)snprintf(draft.sun_path, sizeof draft.sun_path, "%s.%d", settings->socket,
                         getpid()) >= sizeof draft.sun_path)
        return fail(OUTCOME_USAGE, "'%s' is too long for a socket's path", settings->socket);
    if (lstat(settings->socket, &old) == 0 && !S_ISSOCK(old.st_mode))
        return fail(OUTCOME_REFUSED, "%s is there already, and is no socket", settings->socket);
    (void)unlink(draft.sun_path);
    *ret_socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (bind(*ret_socket, (struct sockaddr *)&draft, sizeof draft) < 0 ||
        chmod(draft.sun_path, 0666) < 0 || listen(*ret_socket, SOMAXCONN) < 0 ||
        rename(draft.sun_path, settings->socket) < 0)
        return fail_errno(errno, "cannot listen on %s", settings->socket);
    return 0;
}

/* A container ends with its first process, so that waits for the workers. */
static void on_stop(int signal) {
    (void)signal;
    /* NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): it makes only system calls */
    closefrom(STDERR_FILENO + 1);
    (void)wait(NULL);
    _exit(0);
}

/* A fork is far slower than a connect(), so a flood would keep the queue full. We take all that
 * wait at once, and one child turns away those that are more than their user can have workers. */
struct batch {
    struct connection {
        int fd;
        uid_t uid;
        bool is_surplus;
    } items[BATCH_MAX];
    size_t count, surplus_count;
    int ready[2], start[2]; /* pipes, which carry only their ends */
};

static void batch_add(struct batch *batch, int fd) {
    struct ucred peer = {0};
    size_t earlier = 0;
    (void)getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    for (size_t i = 0; i < batch->count && earlier < ACCOUNT_WORKERS_MAX; i++)
        earlier += batch->items[i].uid == peer.uid;
    batch->items[batch->count++] =
        (struct connection){fd, peer.uid, earlier == ACCOUNT_WORKERS_MAX};
    batch->surplus_count += earlier == ACCOUNT_WORKERS_MAX;
}

static int batch_accept(struct batch *batch, int socket) {
    do {
        int fd = accept4(socket, NULL, NULL, SOCK_CLOEXEC);
        if (fd < 0 && (errno == EBADF || errno == EINVAL))
            return fail_errno(errno, "cannot take connections");
        if (fd < 0) {
            sleep_ns(SHORTAGE_PAUSE_NS);
            break;
        }
        batch_add(batch, fd);
    } while (batch->count < BATCH_MAX && poll(&(struct pollfd){socket, POLLIN, 0}, 1, 0) > 0);
    return 0;
}

static void await_end(int ends[2]) {
    close_pointed(&ends[1]);
    (void)TEMP_FAILURE_RETRY(read(ends[0], &(char){0}, 1));
    close_pointed(&ends[0]);
}

static void close_pipe(int ends[2]) {
    close_pointed(&ends[0]);
    close_pointed(&ends[1]);
}

/* Whoever closes a connection last also closes the descriptors that wait in it, which their sender
 * can make take for ever, except in a process that is ending. So each child closes the others'
 * connections, then we close ours, and only then do they start. `own` is NULL for the surplus. */
static void start_child(const struct agent_settings *settings, int socket, struct batch *batch,
                        const struct connection *own) {
    pid_t child;
    while ((child = fork()) < 0)
        sleep_ns(SHORTAGE_PAUSE_NS);
    if (child)
        return;
    close_pointed(&socket);
    for (struct connection *it = batch->items; it < batch->items + batch->count; it++)
        if (own ? it != own : !it->is_surplus)
            close_pointed(&it->fd);
    close_pipe(batch->ready);
    await_end(batch->start);
    if (own)
        worker_run(settings, own->fd);
    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i].is_surplus)
            worker_turn_away(batch->items[i].fd);
    _exit(0);
}

int agent_serve(const struct agent_settings *settings, int socket) {
    (void)signal(SIGCHLD, SIG_IGN); /* with which wait() returns only once all have ended */
    (void)signal(SIGTERM, on_stop);
    (void)signal(SIGINT, on_stop);
    for (;;) {
        struct batch batch = {0};
        while (pipe2(batch.ready, O_CLOEXEC) < 0)
            sleep_ns(SHORTAGE_PAUSE_NS);
        while (pipe2(batch.start, O_CLOEXEC) < 0)
            sleep_ns(SHORTAGE_PAUSE_NS);
        TRY(batch_accept(&batch, socket));
        for (size_t i = 0; i < batch.count; i++)
            if (!batch.items[i].is_surplus)
                start_child(settings, socket, &batch, &batch.items[i]);
        if (batch.surplus_count)
            start_child(settings, socket, &batch, NULL);
        await_end(batch.ready);
        for (size_t i = 0; i < batch.count; i++)
            close_pointed(&batch.items[i].fd);
        close_pipe(batch.start);
    }
}
