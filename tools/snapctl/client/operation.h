/* The operations of common/protocol/protocol.h, each on all of a job or on none of it. Afterwards
 * each member's reply has its report. */
#pragma once

#include "tools/snapctl/client/job.h"

#define AUTO_JOB CLEANUP(job_free)

int operation_run(struct job *job, enum operation operation);

/* The parts of a suspend and of a resume that a dump shares. */
int operation_begin(struct job *job, enum operation operation);
int operation_save_and_tear_down(struct job *job);
