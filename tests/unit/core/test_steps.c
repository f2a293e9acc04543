#include <criterion/criterion.h>

#include "common/base/util.h"
#include "common/protocol/step_runner.h"

#define TAKEN_MAX 64

/* Notes each step. `trouble` gives `result` the first `times` times. */
struct fake {
    enum step trouble;
    int result;
    unsigned times;
    uint64_t deadline_ns;
    enum step taken[TAKEN_MAX];
    uint64_t timeouts_ms[TAKEN_MAX];
    size_t count;
};

static int take(void *context, enum step step, uint64_t timeout_ms) {
    struct fake *fake = context;
    cr_assert_lt(fake->count, TAKEN_MAX);
    fake->timeouts_ms[fake->count] = timeout_ms;
    fake->taken[fake->count++] = step;
    if (step == STEP_PRECOPY)
        sleep_ns(5 * NS_PER_MS);
    return step == fake->trouble && fake->times-- ? fake->result : 0;
}

static uint64_t in_an_hour(void) {
    return monotonic_ns() + 3600 * NS_PER_S;
}

static int run(struct fake *fake, enum operation operation, bool has_peers) {
    return steps_run(&(struct stepper){take, fake, &fake->deadline_ns, has_peers}, operation);
}

#define ASSERT_TOOK(fake, ...)                                                                     \
    cr_assert_arr_eq((fake).taken, ((enum step[TAKEN_MAX]){__VA_ARGS__}), sizeof(fake).taken)

Test(steps, a_snapshot_releases_the_program_before_it_publishes) {
    struct fake fake = {.deadline_ns = in_an_hour()};
    cr_assert_eq(run(&fake, OPERATION_SNAPSHOT, false), 0);
    ASSERT_TOOK(fake, STEP_BEGIN, STEP_STOP, STEP_SAVE, STEP_RELEASE, STEP_PUBLISH);
}

Test(steps, nothing_is_torn_down_unless_it_was_published) {
    for (int dumps = 0; dumps < 2; dumps++) {
        struct fake fake = {.trouble = STEP_PUBLISH, .result = -OUTCOME_RETRY, .times = 1};
        cr_assert_eq(run(&fake, dumps ? OPERATION_DUMP : OPERATION_SUSPEND, false), -OUTCOME_RETRY);
        ASSERT_TOOK(fake, STEP_BEGIN, STEP_PRECOPY, STEP_STOP, STEP_SAVE, STEP_PUBLISH);
    }
}

Test(steps, a_step_can_end_the_operation_early) {
    struct fake fake = {.trouble = STEP_BEGIN, .result = STEPS_DONE, .times = 1};
    cr_assert_eq(run(&fake, OPERATION_RESUME, false), 0);
    ASSERT_TOOK(fake, STEP_BEGIN);
}

Test(steps, a_stop_that_stalls_is_released_and_given_longer) {
    struct fake fake = {
        .trouble = STEP_STOP, .result = -OUTCOME_RETRY, .times = 2, .deadline_ns = in_an_hour()};
    cr_assert_eq(run(&fake, OPERATION_LOCK, false), 0);
    ASSERT_TOOK(fake, STEP_BEGIN, STEP_STOP, STEP_RELEASE, STEP_STOP, STEP_RELEASE, STEP_STOP,
                STEP_RELEASE);
    cr_assert(fake.timeouts_ms[1] == 250 && fake.timeouts_ms[3] == 500 &&
              fake.timeouts_ms[5] == 1000);
}

Test(steps, a_job_gets_longer_for_its_ranks_to_catch_up) {
    struct fake fake = {
        .trouble = STEP_STOP, .result = -OUTCOME_RETRY, .times = 1, .deadline_ns = in_an_hour()};
    cr_assert_eq(run(&fake, OPERATION_LOCK, true), 0);
    cr_assert(fake.timeouts_ms[1] == 2000 && fake.timeouts_ms[3] == 4000);
}

Test(steps, a_stop_is_not_repeated_past_the_deadline_or_after_a_refusal) {
    struct fake late = {.trouble = STEP_STOP, .result = -OUTCOME_RETRY, .times = 1};
    struct fake refused = {
        .trouble = STEP_STOP, .result = -OUTCOME_REFUSED, .times = 1, .deadline_ns = in_an_hour()};
    cr_assert_eq(run(&late, OPERATION_LOCK, false), -OUTCOME_RETRY);
    cr_assert_eq(run(&refused, OPERATION_LOCK, false), -OUTCOME_REFUSED);
    ASSERT_TOOK(late, STEP_BEGIN, STEP_STOP);
    ASSERT_TOOK(refused, STEP_BEGIN, STEP_STOP);
}

Test(steps, the_time_of_a_precopy_is_given_back) {
    uint64_t deadline_ns = in_an_hour();
    struct fake fake = {.deadline_ns = deadline_ns};
    cr_assert_eq(run(&fake, OPERATION_SUSPEND, false), 0);
    cr_assert_geq(fake.deadline_ns, deadline_ns + 5 * NS_PER_MS);
}

Test(steps, a_process_allows_what_the_runner_sends) {
    for (enum operation each = OPERATION_SNAPSHOT; each <= OPERATION_RESTORE; each++) {
        struct fake fake = {0};
        cr_assert_eq(run(&fake, each, false), 0);
        enum step reached = each > OPERATION_END ? STEP_DETACH : 0;
        bool is_stopped = false;
        for (const enum step *step = fake.taken; *step; step++) {
            cr_assert(steps_allow(MIN(each, OPERATION_DUMP), reached, is_stopped, *step),
                      "step %d of %d", *step, each);
            reached = step_advances(*step) ? *step : reached;
            is_stopped |= *step == STEP_STOP;
            is_stopped &= *step != STEP_RELEASE && *step != STEP_TEAR_DOWN;
        }
    }
}

Test(steps, a_process_refuses_steps_that_would_lose_its_memory) {
    cr_assert_not(steps_allow(OPERATION_SUSPEND, STEP_SAVE, true, STEP_TEAR_DOWN));
    cr_assert_not(steps_allow(OPERATION_SUSPEND, STEP_PUBLISH, false, STEP_TEAR_DOWN));
    cr_assert_not(steps_allow(OPERATION_SNAPSHOT, STEP_PUBLISH, true, STEP_TEAR_DOWN));
    cr_assert_not(steps_allow(OPERATION_SUSPEND, STEP_BEGIN, false, STEP_SAVE));
    cr_assert_not(steps_allow(OPERATION_ROLL_BACK, STEP_BEGIN, false, STEP_LOAD));
    cr_assert_not(steps_allow(OPERATION_SUSPEND, STEP_TEAR_DOWN, false, STEP_DETACH));
    cr_assert_not(steps_allow(OPERATION_DUMP, STEP_ADOPT, false, STEP_LOAD));
    cr_assert_not(steps_allow(OPERATION_RESTORE, STEP_DETACH, false, STEP_ADOPT));
    cr_assert_not(steps_allow(1000, 0, false, STEP_BEGIN));
    cr_assert(steps_allow(OPERATION_RESUME, STEP_LOAD, true, STEP_TEAR_DOWN));
}
