#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Puts a stopped thread's seccomp filters back in force. False, with a line in CRIU's log, if they
 * would stop the code that CRIU runs in it. */
bool keep_filters(pid_t thread);
