/* Has a copy reseed its random generators. shim/control/reseed.c does the work. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <sys/types.h>

/* Call it while CRIU still holds the copy, so that each thread takes the request before it runs any
 * of the program's code. */
int reseed_copy(pid_t root, bool is_new_instance);

/* Queues the signal of common/protocol/thread_signal.h to every thread of a tree. */
int copy_signal_threads(pid_t pid, const siginfo_t *info);
