/* GPUSNAP_KEEP: drops the snapshots that a new one has outdated, and frees their space. */
#pragma once

#include "shim/engine/task.h"

/* Ends a task's use of its store: collects, closes it, and calls process_note_tidy(). If that means
 * waiting for other writers, a thread of its own does it. */
void keep_tidy_up(struct task *task);
