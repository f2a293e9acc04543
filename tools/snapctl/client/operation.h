/* The operations of common/protocol/step_runner.h, each on all of a job or on none of it.
 * Afterwards each member's reply has its report. */
#pragma once

#include "common/protocol/step_runner.h"
#include "tools/snapctl/client/job.h"

#define AUTO_JOB CLEANUP(job_free)

int operation_run(struct job *job, enum operation operation);

/* For those who add to some steps: `take` passes the rest on to operation_take_step(), with the
 * job. This undoes nothing. */
int operation_take_steps(struct job *job, enum operation operation, step_taker *take,
                         void *context);
step_taker operation_take_step;
