/* Host functions that do what the kernels of the same names do, whatever the blocks' shape. */
#pragma once

#include "tests/driver/context.h"

/* The globals that twins use, by name. */
enum {
    GLOBAL_COUNTER,
    GLOBAL_HIDDEN,
    GLOBAL_POINTER,
    GLOBAL_CONSTANT,
    TWIN_GLOBAL_COUNT
};
extern const char *const twin_global_names[TWIN_GLOBAL_COUNT];

struct launch {
    uint64_t globals[TWIN_GLOBAL_COUNT]; /* in the kernel's module, or 0 */
    unsigned blocks;
    uint64_t parameters[7]; /* each widened; a struct takes as many as it needs */
};

/* Runs without the lock. */
typedef CUresult twin_function(const struct launch *launch, struct context *context);

twin_function *twin_named(const char *name);
