/* This process is one member of a real pool. The others are slots that the tests fill in and lock,
 * and the clock moves only when it is told to. */
#include <criterion/criterion.h>
#include <fcntl.h>
#include <unistd.h>

#include "common/pool/eviction.h"

#define NEVER (UINT64_MAX / 2)

static _Atomic uint64_t devices;
static atomic_uint open_captures;
static bool is_asleep;

static bool sleeps(void) {
    return is_asleep;
}

static const struct member_program program = {&devices, &open_captures, sleeps};

static uint64_t now = 1000000 * NS_PER_S;

/* The linker's --wrap dictates the symbols. */
uint64_t fake_realtime_ns(void) __asm__("__wrap_realtime_ns");
uint64_t fake_monotonic_ns(void) __asm__("__wrap_monotonic_ns");
void fake_sleep_ns(uint64_t duration_ns) __asm__("__wrap_sleep_ns");

uint64_t fake_realtime_ns(void) {
    return now;
}

uint64_t fake_monotonic_ns(void) {
    return now;
}

void fake_sleep_ns(uint64_t duration_ns) {
    now += duration_ns;
}

static int table_fd;
static struct table *table;
static struct slot *own;

/* An open file's lock conflicts with the process's own, as another process's would. */
static void lock_slot(off_t number, short type) {
    struct flock lock = {.l_type = type, .l_start = number, .l_len = 1};
    cr_assert_eq(fcntl(table_fd, F_OFD_SETLK, &lock), 0);
}

/* Takes the second slot, so that there are others on both sides of it. */
static void join(void) {
    char name[32], path[96];
    (void)snprintf(name, sizeof name, "unit-%d", getpid());
    (void)snprintf(path, sizeof path, "/dev/shm/gpusnap-pool1-%u-%s", geteuid(), name);
    table_fd = open(path, O_RDWR | O_CREAT, 0600);
    lock_slot(0, F_WRLCK);
    int result = member_table_join(name, &program);
    (void)unlink(path);
    cr_assert_eq(result, 0);
    MEMBER_TABLE_SCOPE(slot);
    table = member_table_get();
    own = slot;
    cr_assert_eq(own, &table->slots[1]);
}

TestSuite(eviction, .init = join, .timeout = 30);

/* One that is busy, and has not had its turn. */
static struct slot *add(enum member_state state) {
    static int count;
    int number = count ? count + 1 : 0;
    count++;
    lock_slot(number, F_WRLCK);
    struct slot *slot = &table->slots[number];
    slot->state = state;
    slot->used_ns = now;
    slot->idle_ns = slot->due_ns = NEVER;
    return slot;
}

static struct slot *add_idle(uint64_t for_s) {
    struct slot *slot = add(MEMBER_PRESENT);
    slot->used_ns = slot->idle_ns = now - for_s * NS_PER_S;
    return slot;
}

static struct slot *add_queued(uint64_t since_ns) {
    struct slot *slot = add(MEMBER_AWAY);
    slot->queued_ns = since_ns;
    slot->expiry_ns = now + NS_PER_S;
    return slot;
}

static void end(const struct slot *slot) {
    lock_slot(slot - table->slots, F_UNLCK);
}

static enum eviction_result evict_after_ms(uint64_t duration_ms) {
    now += duration_ms * NS_PER_MS;
    return evict_for_memory();
}

Test(eviction, asks_only_the_least_recently_used_idle_member) {
    struct slot *recent = add_idle(1), *oldest = add_idle(3), *older = add_idle(2);
    struct slot *busy = add(MEMBER_PRESENT);
    busy->used_ns = now - 4 * NS_PER_S;
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert_eq(oldest->evict_request, EVICT_IF_IDLE);
    cr_assert_eq(oldest->futex, 1);
    cr_assert_not(recent->evict_request || older->evict_request || busy->evict_request);
}

Test(eviction, asks_for_one_members_memory_and_then_for_the_oldest_context) {
    struct slot *first = add_idle(2), *second = add_idle(1);
    struct slot *newer = add(MEMBER_CONTEXT_ONLY), *older = add(MEMBER_CONTEXT_ONLY);
    older->used_ns = now - NS_PER_S;
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert(first->evict_request && !older->evict_request);
    first->state = MEMBER_CONTEXT_ONLY;
    first->used_ns = now;
    first->evict_request = EVICT_NONE;
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert(older->evict_request && !newer->evict_request && !second->evict_request);
}

Test(eviction, a_context_that_cannot_be_given_up_is_not_waited_for) {
    eviction_publish(MEMBER_CONTEXT_ONLY, 0, 0);
    own->evict_request = EVICT_IF_IDLE;
    eviction_publish(MEMBER_CONTEXT_ONLY, 0, 0);
    cr_assert_eq(eviction_request(), EVICT_IF_IDLE);
    eviction_decline();
    cr_assert_eq(own->state, MEMBER_AWAY);
}

Test(eviction, a_call_keeps_its_place_through_a_sleep_and_the_wake) {
    cr_assert(eviction_has_turn());
    is_asleep = true;
    cr_assert(evict_for_call());
    eviction_leave_queue();
    is_asleep = false;
    add_queued(now += NS_PER_MS);
    now += NS_PER_MS;
    cr_assert(eviction_has_turn());
    eviction_publish(MEMBER_LEAVING, 0, 0);
    eviction_leave_queue();
    cr_assert_not(eviction_has_turn());
}

Test(eviction, leaves_members_of_other_gpus_alone) {
    struct slot *other = add_idle(2), *same = add_idle(1);
    other->gpus = 1;
    same->gpus = own->gpus = 2;
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert(same->evict_request && !other->evict_request);
}

Test(eviction, asks_the_longest_overdue_busy_member_only_after_a_second) {
    struct slot *late = add(MEMBER_PRESENT), *latest = add(MEMBER_PRESENT);
    late->due_ns = now - 1;
    latest->due_ns = now - 2;
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert_not(latest->evict_request);
    cr_assert_eq(evict_after_ms(1000), EVICTION_LATER);
    cr_assert(latest->evict_request == EVICT_EVEN_IF_BUSY && !late->evict_request);
}

Test(eviction, never_asks_a_busy_member_before_it_has_had_its_turn) {
    struct slot *busy = add(MEMBER_PRESENT);
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert_eq(evict_after_ms(1000), EVICTION_LATER);
    cr_assert_not(busy->evict_request);
}

Test(eviction, insists_with_an_overdue_member_that_keeps_declining) {
    struct slot *idle = add_idle(1);
    idle->due_ns = now;
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert_eq(atomic_exchange(&idle->evict_request, EVICT_NONE), EVICT_IF_IDLE);
    cr_assert_eq(evict_after_ms(1000), EVICTION_LATER);
    cr_assert_eq(idle->evict_request, EVICT_EVEN_IF_BUSY);
}

Test(eviction, passes_over_a_silent_member_and_in_the_end_gives_up) {
    struct slot *silent = add_idle(2), *next = add_idle(1);
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert_eq(evict_after_ms(1000), EVICTION_LATER);
    cr_assert(silent->evict_request && next->evict_request);
    cr_assert_eq(evict_after_ms(4000), EVICTION_LATER);
    cr_assert_eq(evict_after_ms(1000), EVICTION_NONE);
}

Test(eviction, expects_nothing_of_members_that_cannot_leave) {
    struct slot *fixed = add_idle(1), *capturing = add_idle(1);
    fixed->state = MEMBER_FIXED;
    capturing->is_capturing = true;
    capturing->queued_ns = now + 1;
    capturing->expiry_ns = now + NS_PER_S;
    cr_assert_eq(evict_for_memory(), EVICTION_NONE);
    cr_assert_not(fixed->evict_request || capturing->evict_request);
}

Test(eviction, waits_for_a_leaving_member_for_a_minute) {
    add(MEMBER_LEAVING);
    struct slot *idle = add_idle(1);
    cr_assert_eq(evict_after_ms(59000), EVICTION_LATER);
    cr_assert_not(idle->evict_request);
    cr_assert_eq(evict_after_ms(1000), EVICTION_LATER);
    cr_assert(idle->evict_request);
}

Test(eviction, waits_briefly_for_a_dead_members_memory_and_never_asks_it) {
    struct slot *dead = add_idle(2), *idle = add_idle(1);
    end(dead);
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert_not(idle->evict_request);
    cr_assert_eq(evict_after_ms(200), EVICTION_LATER);
    cr_assert(idle->evict_request && !dead->evict_request);
    idle->state = MEMBER_AWAY;
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert_eq(evict_after_ms(2000), EVICTION_NONE);
}

Test(eviction, reports_anothers_departure_once_and_its_own_never) {
    eviction_publish(MEMBER_PRESENT, 0, 0);
    eviction_publish(MEMBER_AWAY, 0, 0);
    cr_assert_eq(table->departures, 1);
    cr_assert_eq(evict_for_memory(), EVICTION_NONE);
    table->departures++;
    cr_assert_eq(evict_for_memory(), EVICTION_NOW);
    cr_assert_eq(evict_for_memory(), EVICTION_NONE);
}

Test(eviction, backs_off_for_longer_each_time_that_it_has_asked_in_vain) {
    struct slot *other = add_idle(1);
    for (uint64_t pause_ms = 1000; pause_ms <= 4000; pause_ms *= 2) {
        cr_assert_eq(evict_for_memory(), EVICTION_LATER);
        other->state = MEMBER_AWAY;
        other->evict_request = EVICT_NONE;
        cr_assert_eq(evict_for_memory(), EVICTION_NONE);
        other->state = MEMBER_PRESENT;
        cr_assert_eq(evict_after_ms(pause_ms - 1), EVICTION_NONE);
        now += 2 * NS_PER_MS;
    }
}

Test(eviction, a_call_is_repeated_only_while_someone_may_leave) {
    cr_assert_not(evict_for_call());
    cr_assert_eq(own->expiry_ns, 0);
    struct slot *idle = add_idle(1);
    cr_assert(evict_for_call());
    cr_assert(idle->evict_request);
    member_table_leave();
    cr_assert_not(evict_for_call());
}

Test(eviction, only_the_head_of_the_queue_asks) {
    struct slot *earlier = add_queued(now - 1), *idle = add_idle(1);
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert_not(idle->evict_request);
    earlier->expiry_ns = 0;
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    cr_assert(idle->evict_request);
}

Test(eviction, keeps_its_place_until_it_leaves_the_queue) {
    cr_assert(eviction_has_turn());
    add_queued(++now);
    now++;
    cr_assert(eviction_has_turn());
    eviction_leave_queue();
    cr_assert_not(eviction_has_turn());
}

Test(eviction, of_two_that_queue_at_once_the_lower_slot_is_first) {
    struct slot *lower = add_queued(now);
    add_queued(now);
    cr_assert_not(eviction_has_turn());
    lower->expiry_ns = 0;
    cr_assert(eviction_has_turn());
}

Test(eviction, a_dead_or_stopped_member_loses_its_place) {
    end(add_queued(now - 1));
    cr_assert(eviction_has_turn());
    add_queued(now - 1);
    cr_assert_not(eviction_has_turn());
    now += NS_PER_S;
    cr_assert(eviction_has_turn());
}

Test(eviction, declining_clears_the_request_and_puts_off_the_next) {
    eviction_publish(MEMBER_PRESENT, 0, 0);
    eviction_decline();
    cr_assert_eq(own->idle_ns, now);
    own->evict_request = EVICT_IF_IDLE;
    eviction_decline();
    cr_assert_eq(eviction_request(), EVICT_NONE);
    cr_assert(own->idle_ns > now && own->due_ns > now);
}

Test(eviction, a_request_stands_until_the_member_starts_to_leave) {
    own->evict_request = EVICT_EVEN_IF_BUSY;
    eviction_publish(MEMBER_PRESENT, 0, 0);
    cr_assert_eq(eviction_request(), EVICT_EVEN_IF_BUSY);
    eviction_publish(MEMBER_LEAVING, 0, 0);
    cr_assert_eq(eviction_request(), EVICT_NONE);
}

#define JOB 7

static struct slot *add_rank(enum member_state state, uint64_t gpus) {
    struct slot *slot = add(state);
    slot->resume = JOB;
    slot->gpus = gpus;
    return slot;
}

Test(eviction, a_rank_waits_and_is_queued_for_every_gpu_of_its_job) {
    own->gpus = 1;
    add_rank(MEMBER_AWAY, 2);
    struct slot *earlier = add_queued(now - 1);
    earlier->gpus = 2;
    eviction_begin_job(JOB);
    cr_assert_not(eviction_job_takes_turn());
    cr_assert_eq(own->job_gpus, 2);
    earlier->gpus = 4;
    earlier->job_gpus = 1;
    cr_assert_not(eviction_job_takes_turn());
    earlier->job_gpus = 8;
    cr_assert(eviction_job_takes_turn());
}

Test(eviction, all_ranks_have_the_turn_that_one_has_taken_until_their_resume_ends) {
    add_queued(now - 1);
    struct slot *rank = add_rank(MEMBER_AWAY, 1);
    eviction_begin_job(JOB);
    rank->has_turn = true;
    cr_assert(eviction_job_takes_turn());
    rank->has_turn = false;
    eviction_leave_queue();
    eviction_end_job(JOB + 1, false);
    cr_assert(own->expiry_ns && eviction_has_turn());
    eviction_end_job(JOB, false);
    cr_assert_not(eviction_has_turn());
}

Test(eviction, no_one_gets_ahead_of_a_job_that_is_taking_its_memory) {
    cr_assert(eviction_has_turn());
    add_queued(++now)->has_turn = true;
    cr_assert_not(eviction_has_turn());
}

Test(eviction, a_rank_waits_for_no_memory_from_its_own_job) {
    add_rank(MEMBER_ARRIVING, 0);
    eviction_begin_job(JOB);
    cr_assert_eq(evict_for_memory(), EVICTION_NONE);
}

Test(eviction, a_rank_that_has_found_room_backs_off_if_its_job_has_not) {
    struct slot *other = add_idle(1);
    eviction_begin_job(JOB);
    cr_assert_eq(evict_for_memory(), EVICTION_LATER);
    other->evict_request = EVICT_NONE;
    eviction_end_job(JOB, true);
    cr_assert_eq(evict_for_memory(), EVICTION_NONE);
}
