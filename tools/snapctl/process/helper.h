/* snapctl as the library starts it: for a signalled dump, or for a call of the program's. See
 * common/protocol/helper_request.h. */
#pragma once

#include "common/protocol/helper_request.h"
#include "tools/snapctl/process/dump.h"

typedef int dump_function(const struct dump_options *options, struct dumped *dumped);

/* Returns an exit code. */
int helper_main(int argc, char **argv, dump_function *dumper);

/* Pid 1 takes every process along, so it first waits for a helper that has ended its job. */
_Noreturn void helper_outlast_and_exit(int code);
