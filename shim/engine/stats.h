/* Counts operations and wakes, for `snapctl metrics`. */
#pragma once

#include "shim/engine/task.h"

/* For a task that is over, or abandoned. */
void tally_add(const struct task *task);

void tally_reset(void);
struct tally tally_read(void);
