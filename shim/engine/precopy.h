/* Stores a busy program's memory in rounds, each with only a snapshot's stall, so that the suspend
 * or dump which follows finds little left. What changes again has been written in vain, so rounds
 * start small, and end as soon as they stop gaining. */
#pragma once

#include "shim/engine/operation_task.h"

/* Needs the gate open. It starts with reread_ahead(), which is all for a process that goes to
 * sleep by itself. */
int precopy(struct task *task);

/* Stops the program, if that is soon done, and hashes its memory. The caller releases it. */
int precopy_stop_and_hash(struct task *task, struct chunk_list *ret_chunks);
