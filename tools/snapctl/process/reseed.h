/* Has a copy reseed its random generators. shim/control/reseed.c does the work. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Call it while CRIU still holds the copy, so that each thread takes the request before it runs any
 * of the program's code. */
int reseed_copy(pid_t root, bool is_new_instance);
