/* An ordinary use of the GPU, for tests that ask whether a program came to harm: a large, an odd
 * and a small buffer, a module with a global, and a stream. */
#pragma once

#include "gpu.h"

void workload_open(void);

/* step         changes every buffer and the global, and reports them
 * digest       reports the buffers
 * poke OFFSET  changes one word of the large buffer
 * where        reports addresses, sizes and handles, which differ between runs
 * save PATH    writes the odd buffer to a file */
extern const struct command workload_commands[];
