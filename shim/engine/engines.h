/* The three ways to free a GPU. Each saves and unmaps the regions. `replay` then destroys the
 * contexts, `driver` has the driver checkpoint them, and `memory` leaves them. */
#pragma once

#include "shim/engine/operation_task.h"

const char *engine_name(enum engine engine);

/* The engine that the request names, or else the first that the reasons leave. */
int engine_choose(const struct reasons *reasons, const struct request *request,
                  enum engine *ret_engine);

/* A bit for each of enum feature that the reasons leave. */
unsigned engines_possible(const struct reasons *reasons);

/* Refuses the task's operation if the reasons rule it out. Sets its engine, if it needs one. */
int engine_plan(struct task *task, const struct reasons *reasons);

/* Frees the GPU as the process's engine does. It goes on after a failure, to free all it can. */
int engine_give_up(void);

/* Frees the rest, where the process keeps its context. For engine_thread_run(). */
int engine_end_kept_context(void *unused);

/* Undoes both. After a failure the process holds nothing, and may be lost. */
int engine_take_back(struct task *task, struct snapshot *snapshot);
