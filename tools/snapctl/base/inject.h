/* Has a thread that we trace make a system call of ours. CRIU's plugin has this file too. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#define SYSCALL_INSTRUCTION_BYTES 2

struct system_call {
    long number, arguments[4];
    bool lifts_filters; /* seccomp's, for this call alone */
};

/* Stops it, and traces it as inject_call() needs. */
bool inject_seize(pid_t thread);

/* The stopped thread makes this call in place of its next, and then that one after all. Whatever
 * is in its memory, the call is ours. Gives the result, or -1 with errno set. */
long inject_call(pid_t thread, struct system_call call);
