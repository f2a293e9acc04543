#include "shim/arbiter/eviction.h"

#include "common/base/util.h"
#include "shim/core/futex.h"
#include "shim/core/gate.h"
#include "shim/core/thread_state.h"
#include "shim/objects/context/stream_capture.h"

#define POLL_NS (2 * NS_PER_MS)
#define QUEUE_POLL_NS (5 * NS_PER_MS)
#define WORK_NS (20 * NS_PER_MS)
#define QUEUED_NS (2 * NS_PER_S)    /* a member that is stopped holds the queue up no longer */
#define LINGER_NS (100 * NS_PER_MS) /* for a call to take the room that was made for it */
#define DECLINE_NS (50 * NS_PER_MS)
#define COURTESY_NS NS_PER_S       /* how long the head waits for someone to fall idle */
#define ANSWER_NS NS_PER_S         /* another is asked if a member ignores a plea so long, */
#define SILENCE_NS (5 * NS_PER_S)  /* and by now it is taken to be stopped, */
#define MOVE_NS (60 * NS_PER_S)    /* as is one that takes this long to come or go */
#define DYING_NS (200 * NS_PER_MS) /* a dead member's memory usually comes free within this, */
#define DEAD_NS (2 * NS_PER_S)     /* and surely within this */
#define RESTRAINT_MIN_NS NS_PER_S
#define RESTRAINT_MAX_NS (60 * NS_PER_S)

#define FOR_EACH_RIVAL(slot, own)                                                                  \
    for (struct slot *slot = member_table_table()->slots;                                          \
         slot < member_table_table()->slots + MEMBER_SLOTS; slot++)                                \
        if (slot != (own) && (!slot->gpus || !(own)->gpus || slot->gpus & (own)->gpus))

/* A sleeper that does not fit even when all the others have left must not clear the card at every
 * try. These two are under the roster's lock. */
static struct {
    bool has_pleaded;
    uint64_t length_ns, until_ns;
} restraint;
static uint64_t own_departures;

/* The wall clock may step either way, so a time in the future is as far off as one in the past. */
static bool is_within(uint64_t time_ns, uint64_t now, uint64_t span_ns) {
    return (now > time_ns ? now - time_ns : time_ns - now) < span_ns;
}

static bool is_queued(const struct slot *slot, uint64_t now) {
    return slot->expiry_ns - now <= 2 * QUEUED_NS;
}

static bool heads_queue(void) {
    MEMBER_TABLE_SCOPE(own);
    if (!own)
        return true;
    uint64_t now = realtime_ns();
    if (!is_queued(own, now))
        own->queued_ns = now;
    own->expiry_ns = now + QUEUED_NS;
    own->is_capturing = captures_open();
    FOR_EACH_RIVAL(slot, own) {
        bool is_precopy = slot->queued_ns - (slot < own) < own->queued_ns;
        if (is_queued(slot, now) && is_precopy && member_table_is_alive(slot))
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
    if (own)
        own->expiry_ns = duration_ns ? realtime_ns() + duration_ns : 0;
}

void eviction_leave_queue(void) {
    keep_queued(0);
}

struct outlook {
    struct slot *idle, *due; /* the least recently used of those, and the longest overdue */
    bool is_coming;          /* memory is, with no more asking */
    bool has_hope;
};

static void consider_dead(struct outlook *outlook, struct slot *slot, uint64_t now) {
    if (!slot->missed_ns)
        slot->missed_ns = now;
    outlook->is_coming |= is_within(slot->missed_ns, now, DYING_NS);
    outlook->has_hope |= is_within(slot->missed_ns, now, DEAD_NS);
}

static void consider(struct outlook *outlook, struct slot *slot, uint64_t now) {
    bool is_asked =
        slot->evict_request != EVICT_NONE; /* first: it is cleared after the stance is set */
    enum member_state member_state = slot->member_state;
    if (member_state == MEMBER_AWAY || (slot->is_capturing && is_queued(slot, now)))
        return;
    if (!member_table_is_alive(slot)) {
        consider_dead(outlook, slot, now);
    } else if (member_state == MEMBER_ARRIVING || member_state == MEMBER_LEAVING) {
        bool is_moving = is_within(slot->used_ns, now, MOVE_NS);
        outlook->is_coming |= is_moving && member_state == MEMBER_LEAVING;
        outlook->has_hope |= is_moving;
    } else if (member_state == MEMBER_PRESENT && is_asked) {
        outlook->is_coming |= is_within(slot->evict_request_ns, now, ANSWER_NS);
        outlook->has_hope |= is_within(slot->evict_request_ns, now, SILENCE_NS);
    } else if (member_state == MEMBER_PRESENT) {
        bool is_stepped = slot->used_ns > now + ANSWER_NS;
        outlook->has_hope = true;
        if ((slot->idle_ns <= now || is_stepped) &&
            (!outlook->idle || slot->used_ns < outlook->idle->used_ns))
            outlook->idle = slot;
        if (slot->due_ns <= now && (!outlook->due || slot->due_ns < outlook->due->due_ns))
            outlook->due = slot;
    }
}

static void plead(struct slot *slot, enum evict_request evict_request, uint64_t now) {
    slot->evict_request_ns = now;
    slot->evict_request = evict_request;
    futex_signal_at(&slot->futex);
    restraint.has_pleaded = true;
}

static void give_up(uint64_t now) {
    if (!restraint.has_pleaded)
        return;
    restraint.has_pleaded = false;
    restraint.length_ns = MIN(MAX(2 * restraint.length_ns, RESTRAINT_MIN_NS), RESTRAINT_MAX_NS);
    restraint.until_ns = now + restraint.length_ns;
}

static enum prospect look_for_room(bool is_restrained) {
    static _Thread_local uint64_t seen_departures;
    MEMBER_TABLE_SCOPE(own);
    uint64_t now = realtime_ns();
    if (!own || (is_restrained && restraint.until_ns - now <= RESTRAINT_MAX_NS))
        return PROSPECT_NONE;
    struct outlook outlook = {0};
    FOR_EACH_RIVAL(slot, own)
        consider(&outlook, slot, now);
    /* Someone may have left since the caller found the card full. */
    uint64_t departures = member_table_table()->departures - own_departures;
    if (departures != seen_departures) {
        seen_departures = departures;
        return PROSPECT_NOW;
    }
    if (!outlook.has_hope) {
        give_up(now);
        return PROSPECT_NONE;
    }
    /* A member that is only ever idle when it is not asked must leave in the end too. */
    bool insists = !is_within(own->queued_ns, now, COURTESY_NS);
    if (!outlook.is_coming && outlook.idle)
        plead(outlook.idle,
              insists && outlook.idle->due_ns <= now ? EVICT_EVEN_IF_BUSY : EVICT_IF_IDLE, now);
    else if (!outlook.is_coming && outlook.due && insists)
        plead(outlook.due, EVICT_EVEN_IF_BUSY, now);
    return PROSPECT_LATER;
}

static enum prospect work(bool is_restrained) {
    enum prospect prospect = look_for_room(is_restrained);
    for (uint64_t end_ns = monotonic_ns() + WORK_NS;
         prospect == PROSPECT_LATER && monotonic_ns() < end_ns;) {
        sleep_ns(POLL_NS);
        prospect = look_for_room(is_restrained);
    }
    return prospect;
}

enum prospect evict_for_memory(void) {
    return eviction_has_turn() ? work(true) : PROSPECT_LATER;
}

static bool note_gpus(void) {
    MEMBER_TABLE_SCOPE(own);
    if (own)
        member_table_note_gpus();
    return own != NULL;
}

bool evict_for_call(void) {
    PRESERVE_THREAD_STATE();
    bool is_worth_repeating = note_gpus();
    if (is_worth_repeating) {
        /* It may be sent to sleep while it waits. The repeated call then wakes it. */
        while (!gate_wakes_on_use() && !eviction_has_turn())
            continue;
        is_worth_repeating = gate_wakes_on_use() || work(false) != PROSPECT_NONE;
        keep_queued(is_worth_repeating ? LINGER_NS : 0);
    }
    return is_worth_repeating;
}

void eviction_publish(enum member_state member_state, uint64_t until_idle_ns,
                      uint64_t until_due_ns) {
    MEMBER_TABLE_SCOPE(own);
    if (!own)
        return;
    uint64_t now = realtime_ns();
    own->used_ns = now;
    own->idle_ns = now + until_idle_ns;
    own->due_ns = now + until_due_ns;
    own->missed_ns = 0;
    if (member_state == MEMBER_AWAY && own->member_state != MEMBER_AWAY) {
        member_table_table()->departures++;
        own_departures++;
    }
    if (member_state == MEMBER_PRESENT)
        restraint = (__typeof__(restraint)){0};
    if (member_state == MEMBER_ARRIVING || member_state == MEMBER_PRESENT)
        member_table_note_gpus();
    own->member_state = member_state;
    if (member_state != MEMBER_PRESENT)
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
    uint64_t later_ns = realtime_ns() + DECLINE_NS;
    own->idle_ns = MAX(own->idle_ns, later_ns);
    own->due_ns = MAX(own->due_ns, later_ns);
    own->evict_request = EVICT_NONE;
}
