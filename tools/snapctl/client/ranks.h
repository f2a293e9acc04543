/* The ranks of a job take every operation together. The library knows which those are:
 * shim/engine/ranks.h. */
#pragma once

#include "tools/snapctl/client/job.h"

/* Adds every other rank of each member's job. */
int job_add_ranks(struct job *job);
