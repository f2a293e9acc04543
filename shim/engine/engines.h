/* The three ways to free a GPU. Each saves and unmaps the regions. `replay` then destroys the
 * contexts, `driver` has the driver checkpoint them, and `memory` leaves them.
 *
 * `replay` is safe only if all of these hold, so anything that breaks one must rule it out:
 * - Every live object of the driver's is in the log. An unclassified call breaks this.
 * - Every value that a replay changes is translated wherever it can be used. Device code could
 *   hold textures, surfaces, its heap, and addresses of functions or globals unseen. NCCL's table
 *   of functions is exempt, since it is constant and each load fills it in.
 * - Whatever the driver might not accept again has been tried, as each graph is.
 *
 * Managed memory cannot be replayed. The driver gives the same addresses again only while the
 * address space is unchanged, and the CPU may touch them while the context is gone. */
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
