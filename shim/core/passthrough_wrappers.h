/* Wraps functions whose signatures we do not have: entries of the driver's private tables, entry
 * points that cuda.h lacks, and NVML's. All their arguments are passed on. */
#pragma once

#include <stdint.h>

#define OPAQUE_REGISTERS 6

struct opaque_call {
    uint64_t arguments[OPAQUE_REGISTERS];
    const char *name;
    void *real, *caller;
    const struct opaque_rest *rest;
};

/* Decides how to make the call, and returns its result. */
typedef uint64_t opaque_handler(struct opaque_call *call);

/* Calls the real function with call->arguments. */
uint64_t opaque_proceed(struct opaque_call *call);

/* Returns the function to hand out, which calls the handler inside the gate. If the stubs run out,
 * that is `real`, and every engine is ruled out. */
void *opaque_wrap(const char *name, void *real, opaque_handler *handler);
void *opaque_wrap_ungated(const char *name, void *real, opaque_handler *handler);
