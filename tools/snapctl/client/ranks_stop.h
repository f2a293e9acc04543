/* Stops processes whose GPU work waits for each other's.
 *
 * A rank's work ends only if the others have queued the collectives that it has. So one whose work
 * goes on is ahead, and is held. Those whose work has ended are let through a few launches at a
 * time, until all have come to rest. If they overtake it, the roles turn and the steps shrink, down
 * to one launch, which cannot pass a collective. In the second half of the time, all are held. */
#pragma once

#include "tools/snapctl/client/job.h"

/* STEP_STOP for a job of several. */
int ranks_stop(struct job *job, uint64_t timeout_ms);
