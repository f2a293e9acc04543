/* The thread that suspends the process when it is idle or its pool needs the room, and resumes it
 * when it is used. In a job of several processes it has snapctl do that to them all. */
#pragma once

#include "shim/engine/operation_task.h"

/* Does nothing if it has been started. */
int idle_thread_start(void);

/* Joins GPUSNAP_POOL, if that is set, or says why it cannot. */
void idle_thread_join_pool(void);

/* When the program last used the GPU. If that is not being watched, now. */
uint64_t idle_thread_used_ns(void);

/* For the thread that takes snapctl's steps, if the idle thread of any rank has asked for them:
 * in place of task_step(), and before task_end(). */
int idle_thread_take_rank_step(struct task *task, enum step step, uint64_t timeout_ms);
void idle_thread_end_rank_task(struct task *task);

/* For the hook that has just made it. A member of a pool is asked to leave when the GPU is full, so
 * it loads the kernels that save it now. Accepts NULL. */
void idle_thread_note_context(struct object *context);
