/* Counts operations and wakes, for `snapctl metrics`. */
#pragma once

#include "shim/engine/operation_task.h"

/* For a task that is over, or abandoned. */
void stats_add(const struct task *task);

void stats_reset(void);
struct stats stats_read(void);
