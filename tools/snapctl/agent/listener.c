#include "tools/snapctl/agent/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/store/files.h"
#include "tools/snapctl/agent/worker.h"
#include "tools/snapctl/base/output.h"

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

static int listening = -1;

/* A container ends with its first process, so that waits for the workers. */
static void on_stop(int signal) {
    (void)signal;
    (void)close(listening);
    (void)wait(NULL);
    _exit(0);
}

/* Whoever closes a connection last also closes the descriptors that wait in it, which their sender
 * can make take for ever. So the worker starts only when we have closed ours. */
static void start_worker(const struct agent_settings *settings, int socket, int connection) {
    int start[2];
    pid_t worker;
    while (pipe2(start, O_CLOEXEC) < 0)
        sleep_ns(SHORTAGE_PAUSE_NS);
    while ((worker = fork()) < 0)
        sleep_ns(SHORTAGE_PAUSE_NS);
    close_pointed(worker ? &connection : &socket);
    close_pointed(&start[1]);
    if (worker == 0)
        (void)!read(start[0], &(char){0}, 1);
    close_pointed(&start[0]);
    if (worker == 0)
        worker_run(settings, connection);
}

int agent_serve(const struct agent_settings *settings, int socket) {
    listening = socket;
    (void)signal(SIGCHLD, SIG_IGN); /* with which wait() returns only once all have ended */
    (void)signal(SIGTERM, on_stop);
    (void)signal(SIGINT, on_stop);
    for (;;) {
        int connection = accept4(socket, NULL, NULL, SOCK_CLOEXEC);
        if (connection >= 0)
            start_worker(settings, socket, connection);
        else if (errno == EBADF || errno == EINVAL)
            return fail_errno(errno, "cannot take connections");
        else
            sleep_ns(SHORTAGE_PAUSE_NS);
    }
}
