/* The thread that suspends the process when it is idle or its pool needs the room, and resumes it
 * when it is used. */
#pragma once

/* Does nothing if it has been started. */
int idle_thread_start(void);

/* Joins GPUSNAP_POOL, if that is set, or says why it cannot. */
void idle_thread_join_pool(void);

/* For the hook that has just made it. A member of a pool is asked to leave when the GPU is full, so
 * it loads the kernels that save it now. Accepts NULL. */
struct object;
void idle_thread_note_context(struct object *context);
