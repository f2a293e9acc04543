/* This process's lineage, and the lock by which others see that it runs. */
#pragma once

#include "shim/engine/operation_task.h"

/* Takes the lock in the task's store, in place of any other, and gives the lineage for its
 * snapshot. That is unknown if the file system has no such locks. */
struct lineage identity_for(const struct task *task);

/* A dump's image cannot hold the lock's descriptor. The dump's own folder stands in for it. */
void identity_unlock(void);
bool identity_lock(const struct store *store);

void identity_become_copy(void);
