/* What kernels.cu and the programs that launch it share. */
#pragma once

#include <stdint.h>

#define READ_LOADS 8 /* of 16 bytes, that a thread of read_all has in flight */

/* Allocations of one size. */
struct blocks {
    uint64_t table; /* their addresses, in device memory */
    uint64_t count;
    uint64_t words; /* of 8 bytes, in each */
};
