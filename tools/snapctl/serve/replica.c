#include "tools/snapctl/serve/replica.h"

#include <signal.h>
#include <sys/wait.h>

#include "common/pool/eviction.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/replica_leaving.h"

#define REPLICA_FDS 10

struct replicas all_replicas = TAILQ_HEAD_INITIALIZER(all_replicas);
static uint64_t lone_gpu_bytes; /* 0 unless a restore has found that this host has one GPU */

uint64_t reply_patience_ns(const struct model_options *options) {
    return MIN(options->timeout_ns, FAR_NS / REPLY_TIMEOUTS) * REPLY_TIMEOUTS;
}

void replica_tell(struct replica *replica, enum replica_event event, int result) {
    replica->owner->hear(replica->owner->context, replica, event, result);
}

void replica_publish(const struct replica *replica, enum member_state state) {
    member_table_act_for(replica->order.slot);
    eviction_publish(state, 0, 0);
    eviction_leave_queue();
}

void replica_publish_presence(struct replica *replica, bool is_busy) {
    uint64_t used_ns = replica->backend.moved_ns;
    uint64_t idle_ns = time_until(replica->held_until_ns) ? 0 : used_ns + EVICTION_PATIENCE_NS;
    replica->was_busy = is_busy;
    replica->published_ns = used_ns;
    member_table_act_for(replica->order.slot);
    eviction_publish(MEMBER_PRESENT, is_busy ? FAR_NS : time_until(idle_ns),
                     time_until(replica->due_ns));
}

static void arrive(struct replica *replica) {
    uint64_t now_ns = monotonic_ns();
    const struct slot *slot = replica->order.slot;
    uint64_t coming_ns = realtime_ns() - MIN(slot->used_ns, realtime_ns()); /* since it had room */
    coming_ns = MIN(coming_ns, now_ns - replica->move_began_ns);
    replica->phase = REPLICA_RUNNING;
    replica->gpu_use.is_suspended = false;
    replica->backend.is_open = !replica->is_retiring;
    replica->backend.moved_ns = now_ns;
    replica->due_ns = now_ns + eviction_turn_ns(replica->leaving_ns + coming_ns);
    replica->held_until_ns = 0;
    replica_publish_presence(replica, false);
    eviction_leave_queue();
}

/* The init takes its whole namespace with it, and is the last to go. */
static void kill_copy(struct replica *replica) {
    bool holds_memory = replica->order.slot->state != MEMBER_AWAY;
    handle_signal(replica->init_handle.fd, SIGKILL);
    child_end(&replica->restorer, SIGKILL);
    child_end(&replica->mover, SIGKILL);
    gpu_use_interrupt(&replica->gpu_use);
    watch_close(&replica->init_socket);
    watch_for(&replica->init_handle, EPOLLIN);
    replica_publish(replica, holds_memory ? MEMBER_LEAVING : MEMBER_AWAY);
    replica->backend.is_open = false;
    replica->phase = REPLICA_ENDING;
}

void replica_end(struct replica *replica) {
    if (replica->phase >= REPLICA_ENDING)
        return;
    backend_park(&replica->backend);
    kill_copy(replica);
}

static void on_init_handle(void *owner, struct watch *handle) {
    (void)owner;
    watch_close(handle);
}

/* Its connections end with it, each in the way that the program left it. */
static void on_init_socket(void *owner, struct watch *socket) {
    struct replica *replica = owner;
    int status = init_root_status(&(struct init){.socket = socket->fd});
    kill_copy(replica);
    replica_tell(replica, REPLICA_CRASHED,
                 WIFEXITED(status)
                     ? fail(OUTCOME_FAILED, "process %d exited with status %d", replica->pid,
                            WEXITSTATUS(status))
                     : fail(OUTCOME_FAILED, "process %d was ended by signal %d (%s)", replica->pid,
                            WTERMSIG(status), strsignal(WTERMSIG(status))));
}

static int read_restorer(struct replica *replica) {
    struct replica_reply reply;
    CLEANUP(fd_list_close) struct fd_list fd_list = {0};
    TRY(child_read_outcome(&replica->restorer, &reply, sizeof reply, &fd_list));
    if (fd_list.count != 2)
        return fail(OUTCOME_RETRY, "no descriptor is free to hold the copy by");
    fd_list.count = 0;
    replica->init_socket.fd = fd_list.fds[0];
    replica->init_handle.fd = fd_list.fds[1];
    watch_for(&replica->init_socket, EPOLLIN);
    replica->order.init = replica->gpu_use.init = reply.init;
    replica->order.context_bytes = reply.context_bytes;
    replica->device_bytes = reply.device_bytes;
    lone_gpu_bytes = reply.lone_gpu_bytes;
    replica->pid = reply.pid;
    replica->backend.to = reply.to;
    COPY_TEXT(replica->id, reply.id);
    return 0;
}

static void on_restorer(void *owner, struct watch *channel) {
    (void)channel;
    struct replica *replica = owner;
    if (replica->phase != REPLICA_RESTORING) {
        child_end(&replica->restorer, 0);
        return;
    }
    int result = read_restorer(replica);
    if (result < 0)
        kill_copy(replica);
    else
        arrive(replica);
    replica_tell(replica, result < 0 ? REPLICA_FAILED_TO_COME : REPLICA_RESTORED, result);
}

static void lie_suspended(struct replica *replica) {
    replica->phase = REPLICA_SUSPENDED;
    replica->gpu_use.is_suspended = true;
    replica_publish(replica, MEMBER_AWAY);
}

static uint64_t gpu_free_at_most(void) {
    uint64_t bytes = lone_gpu_bytes;
    for (const struct replica *it = TAILQ_FIRST(&all_replicas); it; it = TAILQ_NEXT(it, all_link))
        bytes -= it->phase == REPLICA_RUNNING ? MIN(it->device_bytes, bytes) : 0;
    return lone_gpu_bytes ? bytes : UINT64_MAX;
}

static int start_move(struct replica *replica, enum replica_phase phase, struct child *child,
                      void (*work)(void *order)) {
    replica->move_began_ns = monotonic_ns();
    replica->order.room.deadline_ns =
        replica->move_began_ns + reply_patience_ns(replica->owner->options);
    replica->order.room.free_at_most = gpu_free_at_most();
    gpu_use_interrupt(&replica->gpu_use);
    TRY(child_start(child, work, &replica->order));
    replica->phase = phase;
    return 0;
}

/* From now on it can leave the GPU only by ending. */
static void run_on(struct replica *replica) {
    replica->cannot_sleep = true;
    replica->phase = REPLICA_RUNNING;
    replica_publish_presence(replica, false);
}

static void note_recovery(struct replica *replica, int result) {
    if (result == 0) {
        run_on(replica);
        return;
    }
    replica_end(replica);
    replica_tell(replica, REPLICA_FAILED_TO_COME, result);
}

static void note_suspend(struct replica *replica, int result) {
    replica->leaving_ns = monotonic_ns() - replica->move_began_ns;
    if (result == 0) {
        lie_suspended(replica);
        replica_tell(replica, replica->is_evicted ? REPLICA_EVICTED : REPLICA_FELL_ASLEEP, 0);
        return;
    }
    if (result < 0)
        print_warning("process %d cannot be suspended, so it is ended when its room is needed: %s",
                      replica->pid, failure_text());
    if (result == REPLICA_HAS_NO_STORE ||
        start_move(replica, REPLICA_RECOVERING, &replica->mover, replica_work_recover) < 0)
        run_on(replica);
}

/* A new copy can take any GPU, and needs nothing of this one's snapshot. But it lacks its work. */
static void note_resume(struct replica *replica, int result) {
    if (result == 0)
        arrive(replica);
    else if (result == -OUTCOME_RETRY && (replica->order.room.is_extra || replica->has_own_work))
        lie_suspended(replica);
    else
        replica_end(replica);
    replica_tell(replica, result < 0 ? REPLICA_FAILED_TO_COME : REPLICA_RESUMED, result);
}

static void on_mover(void *owner, struct watch *channel) {
    (void)channel;
    struct replica *replica = owner;
    struct child_outcome outcome;
    int result = child_read_outcome(&replica->mover, &outcome, sizeof outcome, NULL);
    child_end(&replica->mover, SIGKILL);
    if (replica->phase == REPLICA_SUSPENDING)
        note_suspend(replica, result);
    else if (replica->phase == REPLICA_RECOVERING)
        note_recovery(replica, result);
    else if (replica->phase == REPLICA_RESUMING)
        note_resume(replica, result);
}

int replica_start(const struct replica_owner *owner, struct replica_order order,
                  uint64_t host_bytes, struct replica **ret_replica) {
    struct timer *timer = owner->proxy->timer;
    order.site = owner->site;
    order.options = owner->options;
    TRY(member_table_take_slot(&order.slot));
    struct replica *replica = allocate(1, sizeof *replica);
    *replica = (struct replica){.owner = owner,
                                .order = order,
                                .restorer = child_new(on_restorer, replica, timer),
                                .mover = child_new(on_mover, replica, timer),
                                .init_socket = {-1, 0, on_init_socket, replica, timer},
                                .init_handle = {-1, 0, on_init_handle, replica, timer},
                                .host_bytes = host_bytes};
    gpu_use_open(&replica->gpu_use, timer, reply_patience_ns(owner->options));
    backend_add(&replica->backend, owner->proxy);
    proxies_keep_descriptors(REPLICA_FDS);
    TAILQ_INSERT_TAIL(&all_replicas, replica, all_link);
    int result = start_move(replica, REPLICA_RESTORING, &replica->restorer, replica_work_restore);
    if (result < 0)
        replica_free(replica);
    else
        *ret_replica = replica;
    return result;
}

int replica_resume(struct replica *replica, bool is_extra) {
    replica->order.room.is_extra = is_extra;
    replica->has_own_work = replica->gpu_use.wants_gpu;
    return start_move(replica, REPLICA_RESUMING, &replica->mover, replica_work_resume);
}

void replica_end_turn(struct replica *replica) {
    replica->due_ns = 0;
    if (replica->phase == REPLICA_RUNNING)
        replica_publish_presence(replica, replica->was_busy);
}

static void free_slot(struct replica *replica) {
    if (replica->order.slot)
        member_table_free_slot(TAKE(replica->order.slot));
}

void replica_free(struct replica *replica) {
    free_slot(replica);
    backend_remove(&replica->backend);
    proxies_keep_descriptors(-REPLICA_FDS);
    TAILQ_REMOVE(&all_replicas, replica, all_link);
    free(replica);
}

void replica_suspend(struct replica *replica, bool is_evicted) {
    backend_park(&replica->backend);
    replica_publish(replica, MEMBER_LEAVING);
    replica->is_evicted = is_evicted;
    replica->has_slept = true;
    int result = start_move(replica, REPLICA_SUSPENDING, &replica->mover, replica_work_suspend);
    if (result < 0)
        note_suspend(replica, result);
}

static uint64_t advance_ending(struct replica *replica) {
    if (replica->init_handle.fd >= 0)
        return NEVER;
    free_slot(replica);
    if (!replica->has_slept ||
        start_move(replica, REPLICA_TIDYING, &replica->mover, replica_work_tidy) < 0)
        replica->phase = REPLICA_GONE;
    return 0;
}

uint64_t replica_advance(struct replica *replica) {
    uint64_t next_ns = NEVER;
    if (replica->phase == REPLICA_RUNNING)
        next_ns = replica_advance_running(replica);
    else if (replica->phase == REPLICA_SUSPENDED)
        next_ns = replica_advance_suspended(replica);
    else if (replica->phase == REPLICA_ENDING)
        next_ns = advance_ending(replica);
    else if (replica->phase == REPLICA_TIDYING && !child_runs(&replica->mover))
        replica->phase = REPLICA_GONE;
    gpu_use_age(&replica->gpu_use);
    return next_ns;
}
