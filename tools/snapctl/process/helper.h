/* snapctl as the library starts it: for a signalled dump, or for a call of the program's. See
 * common/protocol/helper_request.h. */
#pragma once

#include "common/protocol/helper_request.h"

/* Returns an exit code. */
int helper_main(int argc, char **argv);

/* Pid 1 takes every process along, so it first waits for a helper that has ended its job. */
_Noreturn void helper_outlast_and_exit(int code);
