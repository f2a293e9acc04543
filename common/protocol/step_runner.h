/* The steps of each operation, and the runner that takes them. snapctl runs them on every process
 * of a job, and the library runs them on its own process. */
#pragma once

#include "common/protocol/protocol.h"

/* What a step_taker returns when nothing is left to do. */
#define STEPS_DONE 1

typedef int step_taker(void *context, enum step step, uint64_t timeout_ms);

struct stepper {
    step_taker *take;
    void *context;
    uint64_t *deadline_ns; /* for all the waiting; it is put back by the time that PRECOPY takes */
    bool has_peers;        /* several processes take each step together */
};

/* Stops at the first failure, and undoes nothing. */
int steps_run(const struct stepper *stepper, enum operation operation);

/* Takes STOP until it succeeds, or the deadline comes. Queued work may be waiting for a call that
 * is parked, in any process of the job, so there is a RELEASE and a pause between attempts. */
int steps_stop(const struct stepper *stepper);

/* How long the STOP numbered `attempt`, from 0, may take. Short at first, so that a program whose
 * work waits on a parked call loses little; longer later, so that a long kernel can end. */
uint64_t steps_stop_slice_ms(unsigned attempt);

/* Whether it takes an operation further. The others may be repeated. */
bool step_advances(enum step step);

/* Whether a process may take the step next. `reached` is the last that advanced it, or 0. */
bool steps_allow(enum operation operation, enum step reached, bool is_stopped, enum step step);
