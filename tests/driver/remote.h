/* Checkpoint orders from one process to another. None of this needs the lock. */
#pragma once

#include "tests/driver/checkpoint.h"

/* Starts the restore thread, which takes other processes' orders. */
void remote_listen(void);

CUresult remote_find_thread(pid_t pid, pid_t *ret_tid);
CUresult remote_give(pid_t pid, const struct order *order, CUprocessState *ret_state);
