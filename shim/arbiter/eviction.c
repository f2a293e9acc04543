#include "shim/arbiter/eviction.h"

#include "common/base/util.h"
#include "shim/core/futex.h"
#include "shim/core/gate.h"
#include "shim/core/thread_state.h"
#include "shim/objects/context/stream_capture.h"

#define POLL_NS (2 * NS_PER_MS)
#define QUEUE_POLL_NS (5 * NS_PER_MS)
#define WORK_NS (20 * NS_PER_MS)
#define TICKET_NS (2 * NS_PER_S)    /* a member that is stopped holds the queue up no longer */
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

#define FOR_EACH_RIVAL(seat, own)                                                                  \
    for (struct seat *seat = roster_table()->seats; seat < roster_table()->seats + ROSTER_SEATS;   \
         seat++)                                                                                   \
        if (seat != (own) && (!seat->gpus || !(own)->gpus || seat->gpus & (own)->gpus))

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

static bool is_queued(const struct seat *seat, uint64_t now) {
    return seat->expiry_ns - now <= 2 * TICKET_NS;
}

static bool heads_queue(void) {
    ROSTER_SCOPE(own);
    if (!own)
        return true;
    uint64_t now = realtime_ns();
    if (!is_queued(own, now))
        own->ticket_ns = now;
    own->expiry_ns = now + TICKET_NS;
    own->is_capturing = captures_open();
    FOR_EACH_RIVAL(seat, own) {
        bool is_ahead = seat->ticket_ns - (seat < own) < own->ticket_ns;
        if (is_queued(seat, now) && is_ahead && roster_is_alive(seat))
            return false;
    }
    return true;
}

bool room_has_turn(void) {
    if (heads_queue())
        return true;
    sleep_ns(QUEUE_POLL_NS);
    return false;
}

static void keep_ticket(uint64_t duration_ns) {
    ROSTER_SCOPE(own);
    if (own)
        own->expiry_ns = duration_ns ? realtime_ns() + duration_ns : 0;
}

void room_leave_queue(void) {
    keep_ticket(0);
}

struct outlook {
    struct seat *idle, *due; /* the least recently used of those, and the longest overdue */
    bool is_coming;          /* memory is, with no more asking */
    bool has_hope;
};

static void consider_dead(struct outlook *outlook, struct seat *seat, uint64_t now) {
    if (!seat->missed_ns)
        seat->missed_ns = now;
    outlook->is_coming |= is_within(seat->missed_ns, now, DYING_NS);
    outlook->has_hope |= is_within(seat->missed_ns, now, DEAD_NS);
}

static void consider(struct outlook *outlook, struct seat *seat, uint64_t now) {
    bool is_asked = seat->plea != PLEA_NONE; /* first: it is cleared after the stance is set */
    enum stance stance = seat->stance;
    if (stance == STANCE_AWAY || (seat->is_capturing && is_queued(seat, now)))
        return;
    if (!roster_is_alive(seat)) {
        consider_dead(outlook, seat, now);
    } else if (stance == STANCE_ARRIVING || stance == STANCE_LEAVING) {
        bool is_moving = is_within(seat->used_ns, now, MOVE_NS);
        outlook->is_coming |= is_moving && stance == STANCE_LEAVING;
        outlook->has_hope |= is_moving;
    } else if (stance == STANCE_PRESENT && is_asked) {
        outlook->is_coming |= is_within(seat->plea_ns, now, ANSWER_NS);
        outlook->has_hope |= is_within(seat->plea_ns, now, SILENCE_NS);
    } else if (stance == STANCE_PRESENT) {
        bool is_stepped = seat->used_ns > now + ANSWER_NS;
        outlook->has_hope = true;
        if ((seat->idle_ns <= now || is_stepped) &&
            (!outlook->idle || seat->used_ns < outlook->idle->used_ns))
            outlook->idle = seat;
        if (seat->due_ns <= now && (!outlook->due || seat->due_ns < outlook->due->due_ns))
            outlook->due = seat;
    }
}

static void plead(struct seat *seat, enum plea plea, uint64_t now) {
    seat->plea_ns = now;
    seat->plea = plea;
    bell_ring_at(&seat->bell);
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
    ROSTER_SCOPE(own);
    uint64_t now = realtime_ns();
    if (!own || (is_restrained && restraint.until_ns - now <= RESTRAINT_MAX_NS))
        return PROSPECT_NONE;
    struct outlook outlook = {0};
    FOR_EACH_RIVAL(seat, own)
        consider(&outlook, seat, now);
    /* Someone may have left since the caller found the card full. */
    uint64_t departures = roster_table()->departures - own_departures;
    if (departures != seen_departures) {
        seen_departures = departures;
        return PROSPECT_NOW;
    }
    if (!outlook.has_hope) {
        give_up(now);
        return PROSPECT_NONE;
    }
    /* A member that is only ever idle when it is not asked must leave in the end too. */
    bool insists = !is_within(own->ticket_ns, now, COURTESY_NS);
    if (!outlook.is_coming && outlook.idle)
        plead(outlook.idle,
              insists && outlook.idle->due_ns <= now ? PLEA_EVEN_IF_BUSY : PLEA_IF_IDLE, now);
    else if (!outlook.is_coming && outlook.due && insists)
        plead(outlook.due, PLEA_EVEN_IF_BUSY, now);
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

enum prospect room_make(void) {
    return room_has_turn() ? work(true) : PROSPECT_LATER;
}

static bool note_gpus(void) {
    ROSTER_SCOPE(own);
    if (own)
        roster_note_gpus();
    return own != NULL;
}

bool room_make_for_call(void) {
    GUEST_SCOPE();
    bool is_worth_repeating = note_gpus();
    if (is_worth_repeating) {
        /* It may be sent to sleep while it waits. The repeated call then wakes it. */
        while (!gate_dozes() && !room_has_turn())
            continue;
        is_worth_repeating = gate_dozes() || work(false) != PROSPECT_NONE;
        keep_ticket(is_worth_repeating ? LINGER_NS : 0);
    }
    return is_worth_repeating;
}

void room_publish(enum stance stance, uint64_t until_idle_ns, uint64_t until_due_ns) {
    ROSTER_SCOPE(own);
    if (!own)
        return;
    uint64_t now = realtime_ns();
    own->used_ns = now;
    own->idle_ns = now + until_idle_ns;
    own->due_ns = now + until_due_ns;
    own->missed_ns = 0;
    if (stance == STANCE_AWAY && own->stance != STANCE_AWAY) {
        roster_table()->departures++;
        own_departures++;
    }
    if (stance == STANCE_PRESENT)
        restraint = (__typeof__(restraint)){0};
    if (stance == STANCE_ARRIVING || stance == STANCE_PRESENT)
        roster_note_gpus();
    own->stance = stance;
    if (stance != STANCE_PRESENT)
        own->plea = PLEA_NONE;
}

enum plea room_plea(void) {
    ROSTER_SCOPE(own);
    return own ? own->plea : PLEA_NONE;
}

void room_decline(void) {
    ROSTER_SCOPE(own);
    if (!own || !own->plea)
        return;
    uint64_t later_ns = realtime_ns() + DECLINE_NS;
    own->idle_ns = MAX(own->idle_ns, later_ns);
    own->due_ns = MAX(own->due_ns, later_ns);
    own->plea = PLEA_NONE;
}
