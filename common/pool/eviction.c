#include "common/pool/eviction.h"

#include "common/base/util.h"

#define POLL_NS (2 * NS_PER_MS)
#define QUEUE_POLL_NS (5 * NS_PER_MS)
#define WORK_NS (20 * NS_PER_MS)
#define QUEUED_NS (2 * NS_PER_S)    /* a member that is stopped holds the queue up no longer */
#define LINGER_NS (100 * NS_PER_MS) /* for a call to take the memory that was freed for it */
#define DECLINE_NS (50 * NS_PER_MS)
#define AWAIT_IDLE_NS NS_PER_S     /* how long the head waits for someone to fall idle */
#define ANSWER_NS NS_PER_S         /* another is asked if a member ignores a request so long, */
#define SILENCE_NS (5 * NS_PER_S)  /* and by now it is taken to be stopped, */
#define MOVE_NS (60 * NS_PER_S)    /* as is one that takes this long to come or go */
#define DYING_NS (200 * NS_PER_MS) /* a dead member's memory usually comes free within this, */
#define DEAD_NS (2 * NS_PER_S)     /* and surely within this */
#define BACKOFF_MIN_NS NS_PER_S
#define BACKOFF_MAX_NS (60 * NS_PER_S)

#define FOR_EACH_OTHER(slot, own)                                                                  \
    for (struct slot *slot = member_table_get()->slots;                                            \
         slot < member_table_get()->slots + MEMBER_SLOTS; slot++)                                  \
        if (slot != (own))

/* A sleeping member that does not fit even when all the others have left must not clear the card at
 * every try. These four are under the member table's lock. */
static struct {
    bool has_asked;
    uint64_t length_ns, until_ns;
} backoff;
static uint64_t own_departures;
static uint64_t last_asked_turn;   /* the place in the queue from which it last asked a member */
static bool is_rank[MEMBER_SLOTS]; /* of its own job */
static bool spares_busy;

/* A call was waiting for memory when the process fell asleep. The wake takes its turn and leaves
 * the queue, so the call would start again at the back, and might never get to the head. */
static atomic_bool keeps_place;

/* The wall clock may step either way, so a time in the future is as far off as one in the past. */
static bool is_within(uint64_t time_ns, uint64_t now, uint64_t span_ns) {
    return (now > time_ns ? now - time_ns : time_ns - now) < span_ns;
}

static bool is_queued(const struct slot *slot, uint64_t now) {
    return slot->expiry_ns - now <= 2 * QUEUED_NS;
}

static bool overlap(uint64_t gpus, uint64_t other_gpus) {
    return !gpus || !other_gpus || gpus & other_gpus;
}

static bool resume_together(const struct slot *slot, const struct slot *own) {
    return own->resume && slot->resume == own->resume;
}

static bool is_of_own_job(const struct slot *slot, const struct slot *own) {
    return is_rank[slot - member_table_get()->slots] || resume_together(slot, own);
}

void eviction_set_ranks(const struct ranks *ranks) {
    MEMBER_TABLE_SCOPE(own);
    if (!own)
        return;
    FOR_EACH_OTHER(slot, own)
    is_rank[slot - member_table_get()->slots] =
        ranks->count > 1 && ranks_have(ranks, member_table_pid(slot));
}

void eviction_spare_busy(void) {
    spares_busy = true;
}

bool eviction_is_alone(void) {
    MEMBER_TABLE_SCOPE(own);
    bool is_alone = true;
    if (!own)
        return true;
    FOR_EACH_OTHER(slot, own)
    is_alone &=
        slot->state == MEMBER_AWAY ||
        (!member_table_is_alive(slot) && !is_within(slot->found_dead_ns, realtime_ns(), DEAD_NS));
    return is_alone;
}

bool eviction_sees_busy(void) {
    MEMBER_TABLE_SCOPE(own);
    uint64_t soon_ns = realtime_ns() + EVICTION_PATIENCE_NS;
    if (!own)
        return false;
    FOR_EACH_OTHER(slot, own) {
        enum member_state state = slot->state;
        if ((state == MEMBER_ARRIVING || (state == MEMBER_PRESENT && slot->idle_ns > soon_ns)) &&
            member_table_is_alive(slot))
            return true;
    }
    return false;
}

static bool heads_queue(void) {
    MEMBER_TABLE_SCOPE(own);
    if (!own)
        return true;
    uint64_t now = realtime_ns();
    if (!is_queued(own, now) && !keeps_place)
        own->queued_ns = now;
    own->expiry_ns = now + QUEUED_NS;
    own->is_capturing = member_table_program() && *member_table_program()->open_captures;
    uint64_t job_gpus = 0;
    bool has_turn = own->has_turn;
    FOR_EACH_OTHER(slot, own) {
        job_gpus |= is_of_own_job(slot, own) ? slot->gpus : 0;
        has_turn |= resume_together(slot, own) && slot->has_turn;
    }
    own->job_gpus = job_gpus;
    if (has_turn)
        return true;
    FOR_EACH_OTHER(slot, own) {
        bool is_ahead = slot->has_turn || slot->queued_ns - (slot < own) < own->queued_ns;
        if (is_queued(slot, now) && is_ahead &&
            overlap(slot->gpus | slot->job_gpus, own->gpus | job_gpus) &&
            member_table_is_alive(slot))
            return false;
    }
    return true;
}

bool eviction_has_turn(void) {
    if (heads_queue())
        return true;
    sleep_ns(QUEUE_POLL_NS);
    return false;
}

static void keep_queued(uint64_t duration_ns) {
    MEMBER_TABLE_SCOPE(own);
    if (own && !own->resume)
        own->expiry_ns = duration_ns ? realtime_ns() + duration_ns : 0;
}

void eviction_leave_queue(void) {
    keep_queued(0);
}

struct candidates {
    struct slot *idle, *due; /* the least recently used of those, and the longest overdue */
    struct slot *context;    /* of those that hold only that, the first to have left */
    bool is_freeing;         /* memory is coming free, with no more asking */
    bool may_free;
};

static void consider_dead(struct candidates *candidates, struct slot *slot, uint64_t now) {
    if (!slot->found_dead_ns)
        slot->found_dead_ns = now;
    candidates->is_freeing |= is_within(slot->found_dead_ns, now, DYING_NS);
    candidates->may_free |= is_within(slot->found_dead_ns, now, DEAD_NS);
}

static void consider(struct candidates *candidates, struct slot *slot, uint64_t now) {
    /* Read first, because it is cleared after the state is set. */
    bool is_asked = slot->evict_request != EVICT_NONE;
    enum member_state state = slot->state;
    if (state == MEMBER_AWAY || (slot->is_capturing && is_queued(slot, now)))
        return;
    if (spares_busy &&
        (state == MEMBER_ARRIVING || (state == MEMBER_PRESENT && slot->idle_ns > now)))
        return;
    if (!member_table_is_alive(slot)) {
        consider_dead(candidates, slot, now);
    } else if (state == MEMBER_ARRIVING || state == MEMBER_LEAVING) {
        bool is_moving = is_within(slot->used_ns, now, MOVE_NS);
        candidates->is_freeing |= is_moving && state == MEMBER_LEAVING;
        candidates->may_free |= is_moving;
    } else if ((state == MEMBER_PRESENT || state == MEMBER_CONTEXT_ONLY) && is_asked) {
        candidates->is_freeing |= is_within(slot->evict_request_ns, now, ANSWER_NS);
        candidates->may_free |= is_within(slot->evict_request_ns, now, SILENCE_NS);
    } else if (state == MEMBER_CONTEXT_ONLY) {
        candidates->may_free = true;
        if (!candidates->context || slot->used_ns < candidates->context->used_ns)
            candidates->context = slot;
    } else if (state == MEMBER_PRESENT) {
        bool is_stepped = slot->used_ns > now + ANSWER_NS;
        candidates->may_free = true;
        if ((slot->idle_ns <= now || is_stepped) &&
            (!candidates->idle || slot->used_ns < candidates->idle->used_ns))
            candidates->idle = slot;
        if (slot->due_ns <= now && (!candidates->due || slot->due_ns < candidates->due->due_ns))
            candidates->due = slot;
    }
}

static void ask_to_leave(struct slot *slot, enum evict_request request, uint64_t now) {
    slot->evict_request_ns = now;
    slot->evict_request = request;
    member_table_signal(slot);
    backoff.has_asked = true;
}

/* One member's memory is likely to be what another needs, and a context is not. If that was too
 * little, contexts go first, so that they live only in room that no member could use. */
static void ask_one(const struct candidates *candidates, uint64_t turn, uint64_t now) {
    /* A member that is only ever idle when it is not asked must leave in the end too. */
    bool insists = !is_within(turn, now, AWAIT_IDLE_NS);
    struct slot *idle = candidates->idle;
    if (candidates->context && (!idle || turn == last_asked_turn))
        ask_to_leave(candidates->context, EVICT_IF_IDLE, now);
    else if (idle)
        ask_to_leave(idle, insists && idle->due_ns <= now ? EVICT_EVEN_IF_BUSY : EVICT_IF_IDLE,
                     now);
    else if (candidates->due && insists)
        ask_to_leave(candidates->due, EVICT_EVEN_IF_BUSY, now);
    else
        return;
    last_asked_turn = turn;
}

static void give_up(uint64_t now) {
    if (!backoff.has_asked)
        return;
    backoff.has_asked = false;
    backoff.length_ns = MIN(MAX(2 * backoff.length_ns, BACKOFF_MIN_NS), BACKOFF_MAX_NS);
    backoff.until_ns = now + backoff.length_ns;
}

static enum eviction_result look_for_memory(bool obeys_backoff) {
    static _Thread_local uint64_t seen_departures;
    MEMBER_TABLE_SCOPE(own);
    uint64_t now = realtime_ns();
    if (!own || (obeys_backoff && backoff.until_ns - now <= BACKOFF_MAX_NS))
        return EVICTION_NONE;
    struct candidates candidates = {0};
    FOR_EACH_OTHER(slot, own)
    if (overlap(slot->gpus, own->gpus) && !is_of_own_job(slot, own))
        consider(&candidates, slot, now);
    /* Someone may have left since the caller found the card full. */
    uint64_t departures = member_table_get()->departures - own_departures;
    if (departures != seen_departures) {
        seen_departures = departures;
        return EVICTION_NOW;
    }
    if (!candidates.may_free) {
        give_up(now);
        return EVICTION_NONE;
    }
    if (!candidates.is_freeing)
        ask_one(&candidates, own->queued_ns, now);
    return EVICTION_LATER;
}

static enum eviction_result work(bool obeys_backoff) {
    enum eviction_result prospect = look_for_memory(obeys_backoff);
    for (uint64_t end_ns = monotonic_ns() + WORK_NS;
         prospect == EVICTION_LATER && monotonic_ns() < end_ns;) {
        sleep_ns(POLL_NS);
        prospect = look_for_memory(obeys_backoff);
    }
    return prospect;
}

enum eviction_result evict_for_memory(void) {
    return eviction_has_turn() ? work(true) : EVICTION_LATER;
}

void eviction_begin_job(uint64_t id) {
    MEMBER_TABLE_SCOPE(own);
    if (own)
        own->resume = id;
}

/* A rank that has found room must not clear its card at every try either. */
void eviction_end_job(uint64_t id, bool has_failed) {
    MEMBER_TABLE_SCOPE(own);
    if (!own || !id || own->resume != id)
        return;
    own->resume = own->expiry_ns = 0;
    own->has_turn = false;
    if (has_failed)
        give_up(realtime_ns());
}

/* Returns whether it is in such a resume, whose ranks have all begun by now. */
static bool note_job(bool has_turn) {
    MEMBER_TABLE_SCOPE(own);
    if (!own || !own->resume)
        return false;
    memset(is_rank, 0, sizeof is_rank); /* another may have taken the slot of one since */
    own->has_turn |= has_turn;
    return true;
}

bool eviction_job_takes_turn(void) {
    return !note_job(false) || (eviction_has_turn() && note_job(true));
}

void eviction_job_keep_place(void) {
    MEMBER_TABLE_SCOPE(own);
    if (own && own->resume && own->expiry_ns)
        own->expiry_ns = realtime_ns() + QUEUED_NS;
}

static bool note_gpus(void) {
    MEMBER_TABLE_SCOPE(own);
    if (own)
        member_table_note_gpus();
    return own != NULL;
}

bool evict_for_call(void) {
    bool is_worth_repeating = note_gpus();
    if (is_worth_repeating) {
        /* It may be sent to sleep while it waits. The repeated call then wakes it. */
        while (!member_table_program()->sleeps() && !eviction_has_turn())
            continue;
        bool sleeps = member_table_program()->sleeps();
        keeps_place = sleeps;
        is_worth_repeating = sleeps || work(false) != EVICTION_NONE;
        keep_queued(is_worth_repeating ? LINGER_NS : 0);
    }
    return is_worth_repeating;
}

void eviction_publish(enum member_state state, uint64_t until_idle_ns, uint64_t until_due_ns) {
    MEMBER_TABLE_SCOPE(own);
    if (!own || (state == MEMBER_CONTEXT_ONLY && own->state == state))
        return;
    uint64_t now = realtime_ns();
    own->used_ns = now;
    own->idle_ns = now + until_idle_ns;
    own->due_ns = now + until_due_ns;
    own->found_dead_ns = 0;
    if ((state == MEMBER_AWAY || state == MEMBER_CONTEXT_ONLY) && own->state != MEMBER_AWAY) {
        member_table_get()->departures++;
        own_departures++;
    }
    if (state == MEMBER_LEAVING)
        keeps_place = false;
    if (state == MEMBER_PRESENT)
        backoff = (__typeof__(backoff)){0};
    if (state == MEMBER_ARRIVING || state == MEMBER_PRESENT)
        member_table_note_gpus();
    own->state = state;
    if (state != MEMBER_PRESENT)
        own->evict_request = EVICT_NONE;
}

enum evict_request eviction_request(void) {
    MEMBER_TABLE_SCOPE(own);
    return own ? own->evict_request : EVICT_NONE;
}

void eviction_decline(void) {
    MEMBER_TABLE_SCOPE(own);
    if (!own || !own->evict_request)
        return;
    if (own->state == MEMBER_CONTEXT_ONLY) /* its resume may be waiting behind the one that asks */
        own->state = MEMBER_AWAY;
    uint64_t later_ns = realtime_ns() + DECLINE_NS;
    own->idle_ns = MAX(own->idle_ns, later_ns);
    own->due_ns = MAX(own->due_ns, later_ns);
    own->evict_request = EVICT_NONE;
}
