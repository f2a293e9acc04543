/* Gives the GPU up, and takes it back by replaying the log, as far as the process's engine needs.
 */
#pragma once

#include "shim/engine/operation_task.h"

int tear_down_state(void);

/* Makes all that is torn down again. If it fails, call tear_down_state(). */
int replay_state(struct task *task, struct snapshot *snapshot);

/* As replay_state() but for the regions, and from what dump_detach() has kept. */
int replay_without_store(struct task *task);

/* What follows that, once memory is loaded and mapped: what it shares with other processes, and
 * graphs. */
int replay_finish(struct task *task);

/* Makes one object again. */
int replay_object(struct object *object, struct snapshot *snapshot);

/* All that are torn down, of types of which none depends on a later one or on its own. */
int replay_types(unsigned types, struct snapshot *snapshot);

/* Gives the program its own handles and mappings back, once the regions are there. */
int replay_mappings(void);

/* Makes the object's context current on this thread, if it has one. */
int enter_context_of(struct object *object);
