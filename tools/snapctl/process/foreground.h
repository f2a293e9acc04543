/* Stands in for a program: passes signals on to it, and ends as it does. */
#pragma once

#include "tools/snapctl/process/namespace_init.h"

/* From now on signals wait for foreground_wait(), or are acted on again. */
void foreground_hold_signals(bool hold);

/* Returns the exit code of a copy's root or, with no init, of our child. Collects orphans too. */
int foreground_wait(pid_t pid, const struct init *init);
