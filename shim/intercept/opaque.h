/* Wraps driver functions whose signatures we do not have: entries of private tables, and entry
 * points newer than cuda.h. They pass the gate, and all their arguments are passed on. */
#pragma once

#include <stdint.h>

#define OPAQUE_REGISTERS 6

struct opaque_call {
    uint64_t arguments[OPAQUE_REGISTERS];
    const struct opaque_entry *entry;
    const struct opaque_rest *rest;
};

/* Decides how to make the call, and returns its result. */
typedef uint64_t opaque_handler(struct opaque_call *call);

/* Calls the real function with call->arguments. */
uint64_t opaque_proceed(struct opaque_call *call);

void *opaque_real(const struct opaque_call *call);

/* A handler for a function of which nothing is known: it translates each argument that is a handle,
 * and each function of a module among them that comes back through a pointer. */
uint64_t opaque_guess(struct opaque_call *call);

/* Returns the function to hand out. If the stubs run out, that is `real`, and replay is ruled out.
 */
void *opaque_wrap(const char *name, void *real, opaque_handler *handler);

/* The same, for an entry point that rules replay out once it is called. */
void *opaque_wrap_newer(const char *name, void *real);
