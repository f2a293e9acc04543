#include "tools/snapctl/serve/replica_leaving.h"

#include "common/base/host_limits.h"
#include "common/pool/eviction.h"

#define BUSY_RECHECK_NS (50 * NS_PER_MS)
#define LAST_WORK_NS (250 * NS_PER_MS) /* when it retires, a gap this long ends its work */
#define HOLD_NS (300 * NS_PER_MS)      /* the pool asks again sooner, while it needs the room */
#define SPARE_IDLE_NS (60 * NS_PER_S)  /* --idle off keeps only one copy */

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
    for (struct replica *it = TAILQ_FIRST(&all_replicas); it; it = TAILQ_NEXT(it, all_link)) {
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
    replica_publish_presence(replica, true);
}

/* Returns whether it has begun to leave. */
static bool answer_pool(struct replica *replica) {
    const struct backend *backend = &replica->backend;
    bool is_busy = backend->load || replica->gpu_use.is_working ||
                   (backend->is_open && backend->proxy->counts[PLACE_WAITING]);
    if (is_about_to_end(replica) && !is_busy) {
        replica_publish(replica, MEMBER_LEAVING);
        replica->was_busy = false;
        return false;
    }
    if (is_busy != replica->was_busy || (!is_busy && backend->moved_ns != replica->published_ns))
        replica_publish_presence(replica, is_busy);
    member_table_act_for(replica->order.slot);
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
        replica_suspend(replica, true);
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
    replica_tell(replica, REPLICA_CRASHED,
                 fail(OUTCOME_FAILED, "process %d has hung", replica->pid));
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
    replica_tell(
        replica, REPLICA_TAKES_NO_CONNECTION,
        fail(OUTCOME_FAILED, "process %d takes no connection at %s (%s); is --to where it listens?",
             replica->pid, endpoint_text(backend->to.items).text, strerror(backend->refusal)));
    return true;
}

static uint64_t leave_if_idle(struct replica *replica) {
    const struct model_options *options = replica->owner->options;
    uint64_t end_ns = options->idle_ns ?: replica->is_spare ? SPARE_IDLE_NS : FAR_NS, next_ns;
    bool sleeps = replica->phase == REPLICA_RUNNING && !replica->cannot_sleep &&
                  options->suspend_ns && options->suspend_ns < end_ns;
    /* Its restorer may still be filling the store. */
    if (child_runs(&replica->restorer) && !replica->is_retiring)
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
        replica_suspend(replica, false);
        return 0;
    }
    if (!replica->is_retiring)
        replica_tell(replica, REPLICA_ENDED_IDLE, 0);
    replica_end(replica);
    return 0;
}

uint64_t replica_advance_running(struct replica *replica) {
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
uint64_t replica_advance_suspended(struct replica *replica) {
    if (replica->gpu_use.is_answer_fresh && memory_available() < replica->host_bytes / 4)
        replica->is_retiring = true;
    return leave_if_idle(replica);
}
