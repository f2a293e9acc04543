/* Each client has a thread of its own, so that none can keep another from an answer. */
#include "shim/control/server.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/pool/eviction.h"
#include "shim/control/helper_requests.h"
#include "shim/control/helper_spawn.h"
#include "shim/control/idle_thread.h"
#include "shim/control/listener.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/engine/operation_task.h"
#include "shim/engine/ranks.h"
#include "shim/engine/stats.h"
#include "shim/objects/ipc/ipc.h"

#define CLIENTS_MAX 64
#define HEARTBEAT_MS 100
#define ACCEPT_RETRY_MS 100

/* Each is a descriptor plus one, or 0 if the place is free. */
static atomic_int clients[CLIENTS_MAX];
static pthread_mutex_t closing_lock = PTHREAD_MUTEX_INITIALIZER;

struct session {
    atomic_int *place;
    int socket;
    struct task task;
    struct request request;
    struct reply reply;
    struct fd_list enclosed; /* goes with the reply */
    bool detached;
    char *values; /* a copy's, until it is released */
    size_t values_size;
};

static bool send_reply(struct session *session, struct reply *reply, enum reply_kind kind) {
    reply->version = CONTROL_VERSION;
    reply->kind = kind;
    if (kind == REPLY_PROGRESS)
        return control_send(session->socket, reply, sizeof *reply, NULL, MSG_DONTWAIT) > 0 ||
               errno == EAGAIN;
    bool sent = control_send(session->socket, reply, sizeof *reply, &session->enclosed, 0) > 0;
    fd_list_close(&session->enclosed);
    return sent;
}

static void note_result(struct reply *reply, int result) {
    reply->outcome = (uint32_t)-result;
    if (result < 0)
        COPY_TEXT(reply->text, failure_text());
}

static void queue_with_peers(const struct task *task) {
    if (task->request.saving.has_peers && !task->is_copy)
        eviction_begin_job(task->request.job);
}

static void *run_step(void *argument) {
    struct session *session = argument;
    struct task *task = &session->task;
    const struct request *request = &session->request;
    note_result(&session->reply,
                task->cause == CAUSE_REQUEST
                    ? task_step(task, request->step, request->timeout_ms)
                    : idle_thread_take_rank_step(task, request->step, request->timeout_ms));
    if (task->begun && task->request.operation == OPERATION_RESUME && request->step == STEP_BEGIN)
        queue_with_peers(task);
    if (!process_summary().is_suspended)
        eviction_end_job(task->request.job, false);
    return NULL;
}

static bool joined_in_time(pthread_t thread) {
    struct timespec until = realtime_after_ms(HEARTBEAT_MS);
    return pthread_timedjoin_np(thread, NULL, &until) == 0;
}

static void take_step(struct session *session) {
    struct progress *progress = &session->task.progress;
    pthread_t thread;
    if (thread_start(&thread, run_step, session) < 0) {
        run_step(session);
        return;
    }
    while (!joined_in_time(thread)) {
        struct reply heartbeat = {.progress = {progress->done_bytes, progress->total_bytes}};
        eviction_job_keep_place();
        if (!send_reply(session, &heartbeat, REPLY_PROGRESS))
            progress->cancelled = true;
    }
}

static void move_to(struct session *session, int socket) {
    LOCK_SCOPE(&closing_lock);
    *session->place = socket + 1;
    (void)close(session->socket);
    session->socket = socket;
}

/* Returns whether they have all gone. */
static bool dismiss_other_clients(const struct session *session) {
    LOCK_SCOPE(&closing_lock);
    bool gone = true;
    for (atomic_int *place = clients; place < clients + CLIENTS_MAX; place++) {
        if (*place && place != session->place) {
            (void)shutdown(*place - 1, SHUT_RD);
            gone = false;
        }
    }
    return gone;
}

/* Leaves the process with no socket but the lifeline. snapctl minds the listener, so that new
 * clients wait instead of finding no one. */
static int detach(struct session *session) {
    struct fd_list *fd_list = &session->task.fd_list;
    if (!fd_list->count)
        return fail(OUTCOME_RETRY, "the process has no descriptor to spare for the dump");
    move_to(session, fd_list->fds[--fd_list->count]);
    session->task.report.lifeline_fd = session->socket;
    session->detached = true;
    helper_note_detached(true);
    process_turn_others_away(true);
    member_table_leave();
    session->enclosed.fds[0] = listener_give_up();
    if (session->enclosed.fds[0] < 0) /* it would be in the image, and in a copy's way */
        return fail(OUTCOME_RETRY, "the process could not give up its control socket");
    session->enclosed.count = 1;

    uint64_t deadline_ns = monotonic_ns() + CONTROL_SILENCE_MS * NS_PER_MS;
    while (!dismiss_other_clients(session) || !process_is_tidy()) {
        if (monotonic_ns() > deadline_ns)
            return fail(OUTCOME_RETRY, "timed out: an earlier operation is still tidying up");
        sleep_ns(NS_PER_MS);
    }
    return 0;
}

static bool is_listening(int socket) {
    int listens = 0;
    (void)getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
    return listens;
}

/* A process that is short of descriptors gets only some of those that ATTACH brings. */
static void listen_again(struct session *session) {
    struct fd_list *fd_list = &session->task.fd_list;
    int listener = -1;
    while (session->request.step == STEP_ATTACH && fd_list->count) {
        int fd = fd_list->fds[--fd_list->count];
        *(is_listening(fd) ? &listener : &session->task.packs) = fd;
    }
    listener_take_back(listener);
    process_turn_others_away(false);
    idle_thread_join_pool();
    queue_with_peers(&session->task);
    session->detached = false;
}

static int read_values(struct session *session) {
    struct stat status;
    const struct fd_list *fd_list = &session->task.fd_list;
    if (!fd_list->count || fstat(fd_list->fds[0], &status) < 0)
        return fail(OUTCOME_RETRY, "the copy has no descriptor to spare");
    session->values_size = (size_t)status.st_size;
    session->values = malloc(session->values_size + 1);
    if (!session->values || pread_all(fd_list->fds[0], session->values, session->values_size, 0))
        return fail_memory();
    return 0;
}

static int prepare_to_wake_on_use(void) {
    struct ranks ranks;
    if (spawn_prepare() < 0 && ranks_find(&ranks) == 0 && ranks.count > 1)
        return fail(OUTCOME_REFUSED, "its job could not wake on use: %s", failure_text());
    return idle_thread_start();
}

/* The control side of a step, which comes before the engine's. */
static int prepare_step(struct session *session) {
    struct request *request = &session->request;
    struct task *task = &session->task;
    if (request->step == STEP_BEGIN && !task->begun)
        *task = (struct task){.request = *request,
                              .cause = MIN(request->saving.cause, CAUSE_USE),
                              .fd_list = task->fd_list,
                              .is_counted = request->saving.only_looks};
    if (!task_expects(task, request->step))
        return 0;
    switch (request->step) {
    case STEP_BEGIN:
        helper_apply_call(&task->request);
        return task->request.saving.wakes_on_use ? prepare_to_wake_on_use() : 0;
    case STEP_STOP:
        helper_apply_call(&task->request);
        return 0;
    case STEP_DETACH:
        return detach(session);
    case STEP_ATTACH:
        listen_again(session);
        helper_note_detached(false);
        return 0;
    case STEP_ADOPT:
        task->is_copy = true;
        memcpy(task->request.snapshot, request->snapshot, sizeof request->snapshot);
        memcpy(task->request.store, request->store, sizeof request->store);
        listen_again(session);
        return read_values(session);
    case STEP_PRECOPY:
    case STEP_SAVE:
        task->request.saving.shares_gpu = request->saving.shares_gpu;
        task->request.saving.begun_ns = request->saving.begun_ns;
        return 0;
    case STEP_LOAD:
        task->request.saving.job_bytes = request->saving.job_bytes;
        return 0;
    case STEP_RELEASE:
        task->request.saving.launches = task->step == STEP_STOP ? request->saving.launches : 0;
        return 0;
    case STEP_REPLAY:
        task->request.moves = request->moves;
        return 0;
    default:
        return 0;
    }
}

static void answer(struct session *session) {
    struct request *request = &session->request;
    struct reply *reply = &session->reply;
    control_bound_request(request);
    if (request->step == STEP_STATUS) {
        process_describe(&reply->status);
        reply->status.uses = gate_count_uses();
        if (settings()->signal)
            signal_name(settings()->signal, reply->status.signal);
        return;
    }
    if (request->step == STEP_STATS) {
        reply->stats = stats_read();
        return;
    }
    if (request->step == STEP_TIES || request->step == STEP_RANKS) {
        note_result(reply, request->step == STEP_TIES ? ranks_list_ties(&reply->ranks)
                                                      : ranks_find(&reply->ranks));
        reply->ranks.used_ns = idle_thread_used_ns();
        reply->ranks.dump_call_id = helper_dump_call_id();
        return;
    }
    if (request->step == STEP_NOTIFY) {
        helper_note_result(request);
        return;
    }
    if (request->step == STEP_IPC_IMPORT || request->step == STEP_IPC_CHECK) {
        note_result(reply, request->step == STEP_IPC_CHECK
                               ? ipc_answer_check(&request->ipc_info, &reply->ipc_info)
                               : ipc_answer_import(&request->ipc_info, &reply->ipc_info,
                                                   &session->enclosed));
        return;
    }
    note_result(reply, prepare_step(session));
    if (reply->outcome == OUTCOME_DONE)
        take_step(session);
    reply->report = session->task.report;
    if (session->values && !process.suspended)
        helper_note_restored(TAKE(session->values), session->values_size);
}

/* Returns whether the conversation goes on. */
static bool serve_request(struct session *session) {
    ssize_t size = control_receive(session->socket, &session->request, sizeof session->request,
                                   &session->task.fd_list, 0);
    if (size <= 0)
        return size < 0 && errno == EINTR;
    bool understood =
        size == sizeof session->request && session->request.version == CONTROL_VERSION;
    if (understood && session->request.step == STEP_PING) {
        eviction_job_keep_place();
        return true;
    }
    memset(&session->reply, 0, sizeof session->reply);
    if (understood)
        answer(session);
    else
        note_result(&session->reply, fail(OUTCOME_FAILED,
                                          "this snapctl does not match the process's libgpusnap "
                                          "%s; use the snapctl that came with that",
                                          GPUSNAP_VERSION));
    fd_list_close(&session->task.fd_list);
    return send_reply(session, &session->reply, REPLY_DONE) && understood;
}

static void *serve_client(void *argument) {
    struct session session = {.place = argument};
    session.socket = *session.place - 1;
    struct timeval silence = {.tv_sec = CONTROL_SILENCE_MS / 1000};
    (void)setsockopt(session.socket, SOL_SOCKET, SO_RCVTIMEO, &silence, sizeof silence);
    (void)setsockopt(session.socket, SOL_SOCKET, SO_SNDTIMEO, &silence, sizeof silence);
    while (serve_request(&session))
        continue;
    if (session.detached) {
        listen_again(&session);
        helper_note_detached(false);
    }
    fd_list_close(&session.task.fd_list);
    idle_thread_end_rank_task(&session.task);
    /* A client that sees the socket close may count on the process being released. */
    task_end(&session.task);
    eviction_end_job(session.task.request.job, true);
    move_to(&session, -1);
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

static void *accept_clients(void *argument) {
    (void)argument;
    gate_use_membarrier(); /* here, where the program does not wait for it */
    for (;;) {
        int socket = listener_accept();
        int result = socket < 0 ? 0 : start_client(socket);
        if (socket < 0)
            sleep_ns(ACCEPT_RETRY_MS * NS_PER_MS);
        else if (result < 0)
            turn_away(socket, result);
    }
    return NULL;
}

int server_start(void) {
    TRY(listener_open());
    return thread_start_detached(CONTROL_THREAD_NAME, accept_clients, NULL);
}

void server_stop_in_child(void) {
    listener_close_in_child();
    for (size_t i = 0; i < CLIENTS_MAX; i++)
        if (clients[i])
            (void)close(atomic_exchange(&clients[i], 0) - 1);
}
