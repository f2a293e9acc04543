#include "common/protocol/step_runner.h"

#include "common/base/util.h"

#define STEPS_MAX 8
#define PAUSE_MS 20
#define PEERS_FIRST_ATTEMPT 3 /* ranks need time to catch up with each other */

static const enum step steps_of[][STEPS_MAX] = {
    /* A snapshot does most of its writing in PUBLISH, while the program runs. */
    [OPERATION_SNAPSHOT] = {STEP_BEGIN, STEP_STOP, STEP_SAVE, STEP_RELEASE, STEP_PUBLISH},
    [OPERATION_SUSPEND] = {STEP_BEGIN, STEP_PRECOPY, STEP_STOP, STEP_SAVE, STEP_PUBLISH,
                           STEP_TEAR_DOWN},
    [OPERATION_RESUME] = {STEP_BEGIN, STEP_LOAD, STEP_RELEASE},
    [OPERATION_ROLL_BACK] = {STEP_BEGIN, STEP_STOP, STEP_LOAD, STEP_RELEASE},
    [OPERATION_LOCK] = {STEP_BEGIN, STEP_STOP, STEP_RELEASE}, /* which leaves the gate closed */
    [OPERATION_UNLOCK] = {STEP_BEGIN},
    [OPERATION_DUMP] = {STEP_BEGIN, STEP_PRECOPY, STEP_STOP, STEP_SAVE, STEP_PUBLISH,
                        STEP_TEAR_DOWN, STEP_DETACH},
    [OPERATION_REATTACH] = {STEP_ATTACH, STEP_LOAD, STEP_RELEASE},
    [OPERATION_RESTORE] = {STEP_ADOPT, STEP_REPLAY, STEP_MEMORY, STEP_LOAD, STEP_RELEASE},
};

static uint64_t left_ms(const struct stepper *stepper) {
    uint64_t now_ns = monotonic_ns();
    return (*stepper->deadline_ns - MIN(now_ns, *stepper->deadline_ns)) / NS_PER_MS;
}

uint64_t steps_stop_slice_ms(unsigned attempt) {
    return (uint64_t)250 << MIN(attempt, 8);
}

int steps_stop(const struct stepper *stepper) {
    for (unsigned attempt = stepper->has_peers ? PEERS_FIRST_ATTEMPT : 0;; attempt++) {
        uint64_t timeout_ms = left_ms(stepper);
        int result = stepper->take(stepper->context, STEP_STOP,
                                   MIN(steps_stop_slice_ms(attempt), timeout_ms));
        if (result != -OUTCOME_RETRY || left_ms(stepper) <= PAUSE_MS)
            return result;
        TRY(stepper->take(stepper->context, STEP_RELEASE, left_ms(stepper)));
        sleep_ns(PAUSE_MS * NS_PER_MS);
    }
}

int steps_run(const struct stepper *stepper, enum operation operation) {
    int result = 0;
    for (const enum step *step = steps_of[operation]; *step && result == 0; step++) {
        uint64_t start_ns = monotonic_ns();
        result = *step == STEP_STOP ? steps_stop(stepper)
                                    : stepper->take(stepper->context, *step, left_ms(stepper));
        if (*step == STEP_PRECOPY) /* a transfer is not waiting */
            *stepper->deadline_ns += monotonic_ns() - start_ns;
    }
    return MIN(result, 0);
}

bool step_advances(enum step step) {
    return step != STEP_PRECOPY && step != STEP_STOP && step != STEP_RELEASE && step != STEP_MEMORY;
}

static bool follows(enum operation operation, enum step reached, bool is_stopped, enum step step) {
    enum step last = operation > OPERATION_END ? STEP_DETACH : 0;
    bool stops = false;
    for (const enum step *each = steps_of[operation]; *each; each++) {
        if (*each == step && last == reached && stops == is_stopped)
            return true;
        last = step_advances(*each) ? *each : last;
        stops = *each == STEP_STOP || (stops && *each != STEP_RELEASE && *each != STEP_TEAR_DOWN);
    }
    return false;
}

bool steps_allow(enum operation operation, enum step reached, bool is_stopped, enum step step) {
    if (step == STEP_RELEASE) /* it does nothing unless the gate is closed */
        return true;
    if (operation < OPERATION_SNAPSHOT || operation >= OPERATION_END)
        return false;
    if (operation == OPERATION_RESUME && step == STEP_TEAR_DOWN) /* which undoes the LOAD */
        return reached == STEP_LOAD && is_stopped;
    return follows(operation, reached, is_stopped, step) ||
           (operation == OPERATION_DUMP &&
            (follows(OPERATION_REATTACH, reached, is_stopped, step) ||
             follows(OPERATION_RESTORE, reached, is_stopped, step)));
}
