#include <criterion/criterion.h>
#include <errno.h>
#include <sched.h>

#include "common/pool/idle_futex.h"
#include "shim/core/gate.h"

TestSuite(gate, .timeout = 30);

static atomic_bool lacks_driver;
static atomic_int slow_entries, ended_threads, waits;

static bool load_driver(void) {
    errno = ENOENT;
    return !lacks_driver;
}

static void on_slow_entry(void) {
    slow_entries++;
}

static void on_thread_end(void) {
    ended_threads++;
}

const struct gate_callbacks gate_callbacks = {load_driver, on_slow_entry, on_thread_end};

/* The linker's --wrap shows the moment at which a call parks. */
__typeof__(pthread_cond_wait) real_wait __asm__("__real_pthread_cond_wait");
__typeof__(pthread_cond_wait) counted_wait __asm__("__wrap_pthread_cond_wait");

int counted_wait(pthread_cond_t *condition, pthread_mutex_t *mutex) {
    waits++;
    return real_wait(condition, mutex);
}

/* One call, on a thread of its own. */
struct call {
    const char *name; /* NULL for a poll */
    pthread_t thread;
    CUresult status;
    atomic_bool has_returned;
};

static void *make_call(void *argument) {
    struct call *call = argument;
    call->status = call->name ? gate_enter(call->name) : gate_enter_to_poll();
    if (call->status == CUDA_SUCCESS)
        gate_count_launch();
    if (call->status == CUDA_SUCCESS || call->status == GATE_ASLEEP)
        gate_leave();
    call->has_returned = true;
    return NULL;
}

static bool parks(struct call *call) {
    int before = waits;
    cr_assert_eq(pthread_create(&call->thread, NULL, make_call, call), 0);
    while (!call->has_returned && waits == before)
        sched_yield();
    return !call->has_returned;
}

static CUresult result_of(struct call *call) {
    cr_assert_eq(pthread_join(call->thread, NULL), 0);
    return call->status;
}

static void use(void) {
    cr_assert_eq(gate_enter("use"), CUDA_SUCCESS);
    gate_leave();
}

static void fall_asleep(void) {
    cr_assert_eq(gate_close(), 0);
    gate_set_wake_on_use(true);
}

Test(gate, uses_and_polls_park_until_it_opens) {
    struct call launch = {.name = "launch"}, poll = {0};
    cr_assert_eq(gate_close(), 0);
    cr_assert(parks(&launch) && parks(&poll));
    cr_assert(gate_is_empty());
    gate_open();
    cr_assert_eq(result_of(&launch), CUDA_SUCCESS);
    cr_assert_eq(result_of(&poll), CUDA_SUCCESS);
}

Test(gate, only_the_first_call_after_a_close_is_slow) {
    gate_use_membarrier();
    use();
    use();
    cr_assert_eq(slow_entries, 1);
    cr_assert_eq(gate_close(), 0);
    gate_open();
    use();
    use();
    cr_assert_eq(slow_entries, 2);
}

Test(gate, a_nested_call_passes_and_it_is_empty_after_the_outer_one) {
    cr_assert_eq(gate_enter("outer"), CUDA_SUCCESS);
    cr_assert_eq(gate_close(), 0);
    use();
    cr_assert_not(gate_is_empty());
    gate_leave();
    cr_assert(gate_is_empty());
}

Test(gate, our_own_threads_pass_while_it_is_closed) {
    struct call call = {.name = "callback"};
    cr_assert_eq(gate_close(), 0);
    cr_assert_eq(thread_start(&call.thread, make_call, &call), 0);
    cr_assert_eq(result_of(&call), CUDA_SUCCESS);
}

Test(gate, only_exempt_code_passes_while_it_is_closed) {
    static const char code[3];
    use();
    gate_exempt_code((uintptr_t)&code[1], 1);
    cr_assert_eq(gate_close(), 0);
    cr_assert_not(gate_enter_if_exempt(&code[0]) || gate_enter_if_exempt(&code[2]));
    cr_assert(gate_enter_if_exempt(&code[1]));
    cr_assert_not(gate_is_empty());
    gate_leave();
    cr_assert(gate_is_empty());
}

Test(gate, a_missing_driver_fails_the_call_and_leaves_errno_alone) {
    lacks_driver = true;
    errno = EDOM;
    CUresult status = gate_enter("use");
    cr_assert_eq(errno, EDOM);
    cr_assert_eq(status, CUDA_ERROR_NOT_INITIALIZED);
    cr_assert_eq(slow_entries, 0);
}

Test(gate, polls_enter_while_it_sleeps_and_do_not_wake_it) {
    struct call parked = {0};
    cr_assert_eq(gate_close(), 0);
    cr_assert(parks(&parked));
    gate_set_wake_on_use(true);
    cr_assert_eq(result_of(&parked), GATE_ASLEEP);
    for (int i = 0; i < 2; i++) {
        cr_assert_eq(gate_enter_to_poll(), GATE_ASLEEP);
        cr_assert_not(gate_is_empty());
        gate_leave();
    }
    cr_assert_not(gate_is_wanted(&(struct waker){0}));
}

Test(gate, a_use_signals_the_idle_thread_and_the_first_is_the_waker) {
    struct call first = {.name = "first"}, second = {.name = "second"};
    struct waker waker;
    fall_asleep();
    uint32_t before = idle_futex_read().value;
    cr_assert(parks(&first) && parks(&second));
    cr_assert_neq(idle_futex_read().value, before);
    cr_assert(gate_is_wanted(&waker));
    cr_assert_str_eq(waker.name, "first");

    gate_open();
    cr_assert(result_of(&first) == CUDA_SUCCESS && result_of(&second) == CUDA_SUCCESS);
    cr_assert_not(gate_wakes_on_use());
    fall_asleep();
    cr_assert_not(gate_is_wanted(&waker));
}

Test(gate, a_use_wakes_it_only_once_it_wakes_on_use) {
    struct waker waker;
    cr_assert_eq(gate_close(), 0);
    gate_note_use("an importer");
    cr_assert_not(gate_is_wanted(&waker));
    gate_set_wake_on_use(true);
    cr_assert(gate_is_wanted(&waker));
    gate_fail(CUDA_ERROR_UNKNOWN);
    cr_assert_not(gate_is_wanted(&waker));
}

Test(gate, a_failure_reaches_parked_calls) {
    struct call call = {.name = "launch"};
    cr_assert_eq(gate_close(), 0);
    cr_assert(parks(&call));
    gate_fail(CUDA_ERROR_UNKNOWN);
    cr_assert_eq(result_of(&call), CUDA_ERROR_UNKNOWN);
}

Test(gate, a_failure_reaches_later_calls_and_leaves_it_empty) {
    use();
    gate_fail(CUDA_ERROR_UNKNOWN);
    cr_assert_eq(gate_enter("use"), CUDA_ERROR_UNKNOWN);
    cr_assert(gate_is_empty());
    cr_assert_eq(gate_enter_again(), CUDA_ERROR_UNKNOWN);
    gate_leave();
    cr_assert(gate_is_empty());
}

Test(gate, was_used_reports_each_use_once_and_no_poll) {
    for (int i = 0; i < 2; i++) {
        use();
        cr_assert(gate_was_used(NULL));
        cr_assert_eq(gate_enter_to_poll(), CUDA_SUCCESS);
        cr_assert_not(gate_was_used(NULL));
        gate_leave();
    }
}

Test(gate, a_long_call_is_a_use_for_as_long_as_it_lasts) {
    cr_assert_eq(gate_enter("synchronize"), CUDA_SUCCESS);
    cr_assert(gate_was_used(NULL));
    cr_assert(gate_was_used(NULL));
    gate_leave();
    cr_assert_not(gate_was_used(NULL));
}

Test(gate, the_first_use_after_a_quiet_time_sets_the_flag_and_signals) {
    atomic_bool flag = false;
    cr_assert_not(gate_was_used(&flag));
    uint32_t before = idle_futex_read().value;
    use();
    gate_note_use("another");
    cr_assert(flag);
    cr_assert_eq(idle_futex_read().value, before + 1);
}

Test(gate, an_ended_thread_is_unlisted_and_its_launches_still_count) {
    for (int i = 1; i <= 2; i++) {
        struct call call = {.name = "launch"};
        cr_assert_not(parks(&call));
        cr_assert_eq(result_of(&call), CUDA_SUCCESS);
        cr_assert_eq(ended_threads, i);
        cr_assert_eq(gate_launches(), (uint64_t)i);
    }
}
