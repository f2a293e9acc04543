/* Stores a busy program's memory in rounds, each with only a snapshot's stall, so that the suspend
 * or dump which follows finds little left. What changes again has been written in vain, so rounds
 * start small, and end as soon as they stop gaining. */
#pragma once

#include "shim/engine/operation_task.h"

/* Needs the gate open. */
int precopy(struct task *task);
