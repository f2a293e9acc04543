/* The operations of common/protocol/protocol.h, each on all of a job or on none of it. Afterwards
 * each member's reply has its report. */
#pragma once

#include "tools/snapctl/cli/arguments.h"
#include "tools/snapctl/client/job.h"

#define AUTO_JOB CLEANUP(job_free)

/* The job of the process that `pid_text` names, with the timeout, store, tag and engine given. */
int operation_open(const struct arguments *arguments, const char *pid_text, struct job *ret_job);

int operation_run(struct job *job, enum operation operation);

/* The parts of a suspend and of a resume that a dump shares. */
int operation_begin(struct job *job, enum operation operation);
int operation_save_and_tear_down(struct job *job);

/* Reads --compress and --ram. */
int operation_read_saving(const struct arguments *arguments, struct saving_wishes *ret_wishes);
