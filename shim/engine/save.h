/* Takes a snapshot of a stopped program. Every refusal comes before it writes a byte. */
#pragma once

#include "shim/engine/operation_task.h"

/* Between them, these write everything but the snapshot's own file. For a snapshot the
 * second has work left, and is safe while the program runs. */
int save_state(struct task *task);
int save_rest(struct task *task);

/* Drops what is left. */
void save_end(struct task *task);
