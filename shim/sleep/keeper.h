/* The thread that suspends the process when it is idle or its pool needs the room, and resumes it
 * when it is used. */
#pragma once

/* Does nothing if it has been started. */
int keeper_start(void);

/* Takes a seat in GPUSNAP_POOL, if that is set, or says why it cannot. */
void keeper_join_pool(void);
