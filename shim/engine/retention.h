/* GPUSNAP_KEEP: drops the snapshots that a new one has outdated, and frees their space. */
#pragma once

#include "shim/engine/operation_task.h"

/* Ends a task's use of its store: collects its garbage, closes it, and calls process_note_tidy().
 * If that means waiting for other writers, a thread of its own does it. */
void retention_tidy_up(struct task *task);

/* Frees the snapshot of the process's last sleep. No task may follow. */
void retention_at_exit(void);
