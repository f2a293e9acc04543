/* Each client has a thread of its own, so that none can keep another from an answer. */
#include "shim/control/server.h"

#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/control/options.h"
#include "shim/control/trigger.h"
#include "shim/engine/task.h"
#include "shim/intercept/gate.h"

#define CLIENTS_MAX 64
#define HEARTBEAT_MS 100
#define ACCEPT_RETRY_MS 100

static atomic_int listener = -1;
static ino_t listener_inode;

/* Each is a descriptor plus one, or 0 if the place is free. */
static atomic_int clients[CLIENTS_MAX];

struct session {
    int socket;
    struct task task;
    struct request request;
    struct reply reply;
    sem_t step_done;
};

static bool send_reply(struct session *session, struct reply *reply, enum reply_kind kind) {
    reply->version = CONTROL_VERSION;
    reply->kind = kind;
    int flags = MSG_NOSIGNAL | (kind == REPLY_PROGRESS ? MSG_DONTWAIT : 0);
    return send(session->socket, reply, sizeof *reply, flags) == sizeof *reply ||
           (kind == REPLY_PROGRESS && errno == EAGAIN);
}

static void note_result(struct reply *reply, int result) {
    reply->outcome = (uint32_t)-result;
    if (result < 0)
        (void)snprintf(reply->text, sizeof reply->text, "%s", failure_text());
}

static void *run_step(void *argument) {
    struct session *session = argument;
    note_result(&session->reply,
                task_step(&session->task, session->request.step, session->request.timeout_ms));
    (void)sem_post(&session->step_done);
    return NULL;
}

static bool step_is_done(struct session *session) {
    uint64_t until_ns = realtime_ns() + HEARTBEAT_MS * NS_PER_MS;
    struct timespec until = {(time_t)(until_ns / NS_PER_S), (long)(until_ns % NS_PER_S)};
    return sem_timedwait(&session->step_done, &until) == 0;
}

static void take_step(struct session *session) {
    struct progress *progress = &session->task.progress;
    pthread_t thread;
    if (thread_start(&thread, run_step, session) < 0) {
        run_step(session);
        (void)sem_wait(&session->step_done);
        return;
    }
    while (!step_is_done(session)) {
        struct reply heartbeat = {.progress = {progress->done_bytes, progress->total_bytes}};
        if (!send_reply(session, &heartbeat, REPLY_PROGRESS))
            progress->cancelled = true;
    }
    pthread_join(thread, NULL);
}

static void answer(struct session *session) {
    struct request *request = &session->request;
    struct reply *reply = &session->reply;
    if (request->step == STEP_STATUS) {
        process_describe(&reply->status);
        if (trigger_is_installed())
            signal_name(options()->signal, reply->status.signal);
        return;
    }
    if (request->step == STEP_BEGIN && !session->task.begun) {
        request->engine[sizeof request->engine - 1] = 0;
        request->snapshot[sizeof request->snapshot - 1] = 0;
        request->tag[sizeof request->tag - 1] = 0;
        request->store[sizeof request->store - 1] = 0;
        session->task = (struct task){.request = *request};
    }
    take_step(session);
    reply->report = session->task.report;
}

/* Returns whether the conversation goes on. */
static bool serve_request(struct session *session) {
    ssize_t size = recv(session->socket, &session->request, sizeof session->request, MSG_TRUNC);
    if (size <= 0)
        return size < 0 && errno == EINTR;
    bool understood =
        size == sizeof session->request && session->request.version == CONTROL_VERSION;
    if (understood && session->request.step == STEP_PING)
        return true;
    memset(&session->reply, 0, sizeof session->reply);
    if (understood)
        answer(session);
    else
        note_result(&session->reply,
                    fail(OUTCOME_FAILED, "this snapctl does not match the process's libgpusnap %s",
                         GPUSNAP_VERSION));
    return send_reply(session, &session->reply, REPLY_DONE) && understood;
}

static void *serve_client(void *argument) {
    atomic_int *place = argument;
    struct session session = {.socket = *place - 1};
    struct timeval silence = {.tv_sec = CONTROL_SILENCE_MS / 1000};
    (void)setsockopt(session.socket, SOL_SOCKET, SO_RCVTIMEO, &silence, sizeof silence);
    (void)setsockopt(session.socket, SOL_SOCKET, SO_SNDTIMEO, &silence, sizeof silence);
    (void)sem_init(&session.step_done, 0, 0);
    while (serve_request(&session))
        continue;
    /* A client that sees the socket close may count on the process being released. */
    task_end(&session.task);
    *place = 0;
    (void)close(session.socket);
    task_tidy(&session.task);
    return NULL;
}

static int check_client(int socket) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0 ||
        (peer.uid != 0 && peer.uid != geteuid()))
        return fail(OUTCOME_FAILED, "the process belongs to another user");
    return 0;
}

static int start_client(int socket) {
    TRY(check_client(socket));
    for (size_t i = 0; i < CLIENTS_MAX; i++) {
        if (clients[i])
            continue;
        clients[i] = socket + 1;
        int result = thread_start_detached("gpusnap-client", serve_client, &clients[i]);
        if (result < 0)
            clients[i] = 0;
        return result;
    }
    return fail(OUTCOME_RETRY, "the process has %d other clients", CLIENTS_MAX);
}

static void turn_away(int socket, int result) {
    struct reply reply = {.version = CONTROL_VERSION, .kind = REPLY_DONE};
    note_result(&reply, result);
    (void)send(socket, &reply, sizeof reply, MSG_NOSIGNAL | MSG_DONTWAIT);
    (void)close(socket);
}

static int listen_for_clients(void) {
    struct stat pid_namespace, identity;
    if (stat("/proc/self/ns/pid", &pid_namespace) < 0)
        return fail_errno(errno, "cannot read /proc/self/ns/pid");
    struct sockaddr_un address;
    socklen_t size = control_address(pid_namespace.st_ino, getpid(), &address);
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) < 0 || listen(fd, CLIENTS_MAX) < 0 ||
        fstat(fd, &identity) < 0)
        return fail_errno(errno, "cannot listen on @%s", address.sun_path + 1);
    listener_inode = identity.st_ino;
    listener = fd;
    fd = -1;
    return 0;
}

/* A program that closes all its descriptors may reuse our number for a socket of its own. */
static bool still_listening(void) {
    struct stat identity;
    return fstat(listener, &identity) == 0 && S_ISSOCK(identity.st_mode) &&
           identity.st_ino == listener_inode;
}

static void *accept_clients(void *argument) {
    (void)argument;
    gate_lighten(); /* here, where the program does not wait for it */
    for (;;) {
        int socket = still_listening() || listen_for_clients() == 0
                         ? accept4(listener, NULL, NULL, SOCK_CLOEXEC)
                         : -1;
        int result = socket < 0 ? 0 : start_client(socket);
        if (socket < 0)
            sleep_ns(ACCEPT_RETRY_MS * NS_PER_MS);
        else if (result < 0)
            turn_away(socket, result);
    }
    return NULL;
}

int server_start(void) {
    TRY(listen_for_clients());
    return thread_start_detached("gpusnap-control", accept_clients, NULL);
}

void server_stop_in_child(void) {
    if (still_listening())
        (void)close(listener);
    listener = -1;
    for (size_t i = 0; i < CLIENTS_MAX; i++)
        if (clients[i])
            (void)close(atomic_exchange(&clients[i], 0) - 1);
}
