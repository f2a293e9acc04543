#include "tools/snapctl/serve/replica.h"

#include <signal.h>
#include <sys/wait.h>

#include "common/base/host_limits.h"
#include "common/pool/eviction.h"
#include "tools/snapctl/base/output.h"

#define BUSY_RECHECK_NS (50 * NS_PER_MS)
#define LAST_WORK_NS (250 * NS_PER_MS) /* when it retires, a gap this long ends its work */
#define HOLD_NS (300 * NS_PER_MS)      /* the pool asks again sooner, while it needs the room */
#define SPARE_IDLE_NS (60 * NS_PER_S)  /* --idle off keeps only one copy */
#define FAR_NS (NEVER / 4)
#define REPLICA_FDS 10

static TAILQ_HEAD(, replica) all = TAILQ_HEAD_INITIALIZER(all);
static uint64_t lone_gpu_bytes; /* 0 unless a restore has found that this host has one GPU */

uint64_t reply_patience_ns(const struct model_options *options) {
    return MIN(options->timeout_ns, FAR_NS / REPLY_TIMEOUTS) * REPLY_TIMEOUTS;
}

static uint64_t time_until(uint64_t time_ns) {
    return time_ns - MIN(monotonic_ns(), time_ns);
}

static void tell(struct replica *replica, enum replica_event event, int result) {
    replica->owner->hear(replica->owner->context, replica, event, result);
}

/* The calls of eviction.h that follow are then about this copy. */
static void act_for(const struct replica *replica) {
    member_table_act_for(replica->order.slot);
}

static void publish(const struct replica *replica, enum member_state state) {
    act_for(replica);
    eviction_publish(state, 0, 0);
    eviction_leave_queue();
}

static void publish_presence(struct replica *replica, bool is_busy) {
    uint64_t used_ns = replica->backend.moved_ns;
    uint64_t idle_ns = time_until(replica->held_until_ns) ? 0 : used_ns + EVICTION_PATIENCE_NS;
    replica->was_busy = is_busy;
    replica->published_ns = used_ns;
    act_for(replica);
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
    publish_presence(replica, false);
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
    publish(replica, holds_memory ? MEMBER_LEAVING : MEMBER_AWAY);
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
    tell(replica, REPLICA_CRASHED,
         WIFEXITED(status) ? fail(OUTCOME_FAILED, "process %d exited with status %d", replica->pid,
                                  WEXITSTATUS(status))
                           : fail(OUTCOME_FAILED, "process %d was ended by signal %d (%s)",
                                  replica->pid, WTERMSIG(status), strsignal(WTERMSIG(status))));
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
    tell(replica, result < 0 ? REPLICA_FAILED_TO_COME : REPLICA_RESTORED, result);
}

static void lie_suspended(struct replica *replica) {
    replica->phase = REPLICA_SUSPENDED;
    replica->gpu_use.is_suspended = true;
    publish(replica, MEMBER_AWAY);
}

/* From now on it can leave the GPU only by ending. */
static void note_suspend(struct replica *replica, int result) {
    replica->leaving_ns = monotonic_ns() - replica->move_began_ns;
    if (result == 0) {
        lie_suspended(replica);
        tell(replica, replica->is_evicted ? REPLICA_EVICTED : REPLICA_FELL_ASLEEP, 0);
        return;
    }
    if (result != REPLICA_HAS_NO_STORE)
        print_warning("process %d cannot be suspended, so it is ended when its room is needed: %s",
                      replica->pid, failure_text());
    replica->cannot_sleep = true;
    replica->phase = REPLICA_RUNNING;
    publish_presence(replica, false);
}

/* A new copy can take any GPU, and needs nothing of this one's snapshot. But it lacks its work. */
static void note_resume(struct replica *replica, int result) {
    if (result == 0)
        arrive(replica);
    else if (result == -OUTCOME_RETRY && (replica->order.room.is_extra || replica->has_own_work))
        lie_suspended(replica);
    else
        replica_end(replica);
    tell(replica, result < 0 ? REPLICA_FAILED_TO_COME : REPLICA_RESUMED, result);
}

static void on_mover(void *owner, struct watch *channel) {
    (void)channel;
    struct replica *replica = owner;
    struct replica_reply reply;
    int result = child_read_outcome(&replica->mover, &reply, sizeof reply, NULL);
    child_end(&replica->mover, SIGKILL);
    if (replica->phase == REPLICA_SUSPENDING)
        note_suspend(replica, result);
    else if (replica->phase == REPLICA_RESUMING)
        note_resume(replica, result);
}

static uint64_t gpu_free_at_most(void) {
    uint64_t bytes = lone_gpu_bytes;
    for (const struct replica *it = TAILQ_FIRST(&all); it; it = TAILQ_NEXT(it, all_link))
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
    TAILQ_INSERT_TAIL(&all, replica, all_link);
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
        publish_presence(replica, replica->was_busy);
}

static void free_slot(struct replica *replica) {
    if (replica->order.slot)
        member_table_free_slot(TAKE(replica->order.slot));
}

void replica_free(struct replica *replica) {
    free_slot(replica);
    backend_remove(&replica->backend);
    proxies_keep_descriptors(-REPLICA_FDS);
    TAILQ_REMOVE(&all, replica, all_link);
    free(replica);
}

static void suspend(struct replica *replica, bool is_evicted) {
    backend_park(&replica->backend);
    publish(replica, MEMBER_LEAVING);
    replica->is_evicted = is_evicted;
    replica->has_slept = true;
    int result = start_move(replica, REPLICA_SUSPENDING, &replica->mover, replica_work_suspend);
    if (result < 0)
        note_suspend(replica, result);
}

static uint64_t used_ns(const struct replica *replica) {
    return MAX(replica->backend.moved_ns, replica->gpu_use.used_ns);
}

/* Work of its own may have pauses, so only --idle without any shows that it is over. */
static bool may_have_work(const struct replica *replica) {
    uint64_t worked_ns = replica->gpu_use.worked_ns;
    uint64_t pause_ns = replica->owner->options->idle_ns ?: SPARE_IDLE_NS;
    return worked_ns && !replica->is_stopping && time_until(worked_ns + pause_ns);
}

static bool is_about_to_end(const struct replica *replica) {
    return replica->is_retiring && !replica->backend.load && !replica->gpu_use.is_working &&
           !may_have_work(replica);
}

/* Suspended copies go first. One that is in use goes only once it has had its turn. */
static bool can_be_ended(const struct replica *replica, bool is_extra) {
    bool is_idle = !replica->backend.load && !replica->gpu_use.is_working &&
                   !time_until(replica->backend.moved_ns + EVICTION_PATIENCE_NS);
    if (replica->phase == REPLICA_SUSPENDED)
        return !replica->gpu_use.wants_gpu && !replica->is_retiring;
    return replica->phase == REPLICA_RUNNING && !replica->is_retiring &&
           (is_idle || (!is_extra && !time_until(replica->due_ns)));
}

static bool goes_before(const struct replica *first, const struct replica *second) {
    return first->phase != second->phase ? first->phase == REPLICA_SUSPENDED
                                         : used_ns(first) < used_ns(second);
}

bool replicas_make_host_room(uint64_t host_bytes, bool is_extra) {
    struct replica *oldest = NULL;
    uint64_t needed = host_bytes + host_bytes / 2; /* a copy grows, and a restore takes some too */
    size_t count = 0;
    bool is_freeing = false;
    for (struct replica *it = TAILQ_FIRST(&all); it; it = TAILQ_NEXT(it, all_link)) {
        count += it->phase < REPLICA_TIDYING;
        needed += it->phase == REPLICA_RESTORING ? it->host_bytes : 0;
        is_freeing |=
            it->phase == REPLICA_ENDING || (it->phase < REPLICA_ENDING && is_about_to_end(it));
        if (can_be_ended(it, is_extra) && (!oldest || goes_before(it, oldest)))
            oldest = it;
    }
    if (!count || (count < MEMBER_SLOTS * 7 / 8 && memory_available() >= needed))
        return true;
    if (oldest && !is_freeing) {
        oldest->is_retiring = true;
        timer_set(oldest->owner->proxy->timer, 0);
    }
    return false;
}

/* Whether it owes a reply, but for those that have been silent for too long. */
static bool owes_reply(const struct replica *replica) {
    uint64_t now_ns = monotonic_ns();
    return backend_is_busy(&replica->backend,
                           now_ns - MIN(reply_patience_ns(replica->owner->options), now_ns));
}

/* Whether it has moved no byte, and has not used the GPU, for so long. */
static bool is_quiet_for(struct replica *replica, uint64_t quiet_ns, uint64_t *ret_next_ns) {
    uint64_t now_ns = monotonic_ns(), moved_ns = replica->backend.moved_ns;
    *ret_next_ns = now_ns + BUSY_RECHECK_NS;
    return now_ns >= moved_ns + BUSY_RECHECK_NS && !owes_reply(replica) &&
           gpu_use_is_over(&replica->gpu_use, moved_ns, quiet_ns, ret_next_ns);
}

/* New requests wait for as long as the pool insists, so that those in flight come to an end. If one
 * does not, the copy gets another turn. */
static void hold_requests(struct replica *replica) {
    uint64_t now_ns = monotonic_ns(), timeout_ns = replica->owner->options->timeout_ns;
    if (now_ns >= replica->held_until_ns)
        replica->held_since_ns = now_ns;
    replica->held_until_ns = now_ns + HOLD_NS;
    if (now_ns - replica->held_since_ns < timeout_ns)
        return;
    replica->held_until_ns = 0;
    replica->due_ns = now_ns + timeout_ns;
    publish_presence(replica, true);
}

/* Returns whether it has begun to leave. */
static bool answer_pool(struct replica *replica) {
    const struct backend *backend = &replica->backend;
    bool is_busy = backend->load || replica->gpu_use.is_working ||
                   (backend->is_open && backend->proxy->counts[PLACE_WAITING]);
    if (is_about_to_end(replica) && !is_busy) {
        publish(replica, MEMBER_LEAVING);
        replica->was_busy = false;
        return false;
    }
    if (is_busy != replica->was_busy || (!is_busy && backend->moved_ns != replica->published_ns))
        publish_presence(replica, is_busy);
    act_for(replica);
    enum evict_request request = eviction_request();
    if (!request)
        return false;
    bool is_idle = !is_busy && (time_until(replica->held_until_ns) ||
                                !time_until(backend->moved_ns + EVICTION_PATIENCE_NS / 2));
    if (request == EVICT_EVEN_IF_BUSY)
        hold_requests(replica);
    bool leaves = (is_idle || request == EVICT_EVEN_IF_BUSY) && !owes_reply(replica);
    /* The GPU may still be working on a request that has long been silent. */
    if (leaves && !replica->cannot_sleep && !backend_is_busy(backend, 0)) {
        suspend(replica, true);
        return true;
    }
    replica->is_retiring |= leaves;
    eviction_decline();
    return false;
}

/* Its backlog is full, and it has taken no connection, moved no byte and not used the GPU for as
 * long as a reply may take. The clients that wait have sent it nothing, so the next copy can have
 * them. */
static bool end_if_hung(struct replica *replica) {
    const struct backend *backend = &replica->backend;
    uint64_t since_ns = MAX(MAX(backend->moved_ns, backend->joined_ns), replica->queued_ns);
    uint64_t next_ns; /* the proxy's dialling brings turns */
    if (!gpu_use_is_over(&replica->gpu_use, since_ns, reply_patience_ns(replica->owner->options),
                         &next_ns))
        return false;
    replica_end(replica);
    tell(replica, REPLICA_CRASHED, fail(OUTCOME_FAILED, "process %d has hung", replica->pid));
    return true;
}

/* A program may begin to listen only once it is restored. It may also have stopped listening in
 * order to finish its replies, or its work on the GPU. */
static bool retire_if_not_listening(struct replica *replica) {
    const struct backend *backend = &replica->backend;
    if (!backend->refused_since_ns ||
        time_until(backend->refused_since_ns + replica->owner->options->timeout_ns))
        return false;
    replica->is_retiring = true;
    tell(replica, REPLICA_TAKES_NO_CONNECTION,
         fail(OUTCOME_FAILED,
              "process %d takes no connection at %s (%s); is --to where it listens?", replica->pid,
              endpoint_text(backend->to.items).text, strerror(backend->refusal)));
    return true;
}

static uint64_t leave_if_idle(struct replica *replica) {
    const struct model_options *options = replica->owner->options;
    uint64_t end_ns = options->idle_ns ?: replica->is_spare ? SPARE_IDLE_NS : FAR_NS, next_ns;
    bool sleeps = replica->phase == REPLICA_RUNNING && !replica->cannot_sleep &&
                  options->suspend_ns && options->suspend_ns < end_ns;
    if (child_runs(&replica->restorer) &&
        !replica->is_retiring) /* which may be filling the store */
        return NEVER;
    if (replica->is_retiring)
        end_ns = may_have_work(replica) ? options->idle_ns ?: SPARE_IDLE_NS : LAST_WORK_NS;
    else if (!sleeps && end_ns == FAR_NS && replica->phase == REPLICA_RUNNING &&
             !replica->gpu_use.is_working)
        return NEVER;
    sleeps &= !replica->is_retiring;
    if (!is_quiet_for(replica, sleeps ? options->suspend_ns : end_ns, &next_ns))
        return next_ns;
    if (sleeps) {
        suspend(replica, false);
        return 0;
    }
    if (!replica->is_retiring)
        tell(replica, REPLICA_ENDED_IDLE, 0);
    replica_end(replica);
    return 0;
}

static uint64_t advance_running(struct replica *replica) {
    struct backend *backend = &replica->backend;
    if (answer_pool(replica))
        return 0;
    bool is_held = time_until(replica->held_until_ns), was_open = backend->is_open;
    backend->is_open = !replica->is_retiring && !is_held;
    if (backend->is_open != was_open)
        return 0;
    bool is_queued = backend->is_open && backend->proxy->counts[PLACE_WAITING];
    if (!is_queued || !replica->queued_ns)
        replica->queued_ns = is_queued ? monotonic_ns() : 0;
    if (is_queued)
        return end_if_hung(replica) || retire_if_not_listening(replica) ? 0 : NEVER;
    uint64_t next_ns = leave_if_idle(replica);
    return MIN(next_ns, is_held ? replica->held_until_ns : NEVER);
}

/* Others may take the host's memory too, so each answer about its work is a time to look. */
static uint64_t advance_suspended(struct replica *replica) {
    if (replica->gpu_use.is_answer_fresh && memory_available() < replica->host_bytes / 4)
        replica->is_retiring = true;
    return leave_if_idle(replica);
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
        next_ns = advance_running(replica);
    else if (replica->phase == REPLICA_SUSPENDED)
        next_ns = advance_suspended(replica);
    else if (replica->phase == REPLICA_ENDING)
        next_ns = advance_ending(replica);
    else if (replica->phase == REPLICA_TIDYING && !child_runs(&replica->mover))
        replica->phase = REPLICA_GONE;
    gpu_use_age(&replica->gpu_use);
    return next_ns;
}
