/* Restores that each took a part of the GPU memory that they need would all fail, so they are
 * admitted one at a time, in the order in which they came. */
#pragma once

#include <stdint.h>

#define ADMISSION_FILE "/run/gpusnap.turn"

/* Waits for as long as other restores keep ending. Closing the descriptor admits the next, or ends
 * the wait if this fails. It is -1 for a user who cannot reach the file. */
int restore_queue_wait(const char *path, uint64_t timeout_ms, int *ret_lock);

/* Starts the waiters' timeouts anew, for a restore that is slow but has a timeout of its own. */
void restore_queue_renew(const char *path);
