/* Gives the program our wrappers when it asks for the driver's functions by name. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct wrapper {
    const char *name;
    void *function;
    void *const *real;
};

/* Generated; sorted by name. */
extern const struct wrapper wrappers[];
extern const size_t wrapper_count;

bool lookup_load_driver(void);

/* The answer to a call that might run on stale handles. */
struct opaque_call;
uint64_t lookup_refuse(const struct opaque_call *call);

/* Tells the dlsym in trampolines.S where to jump. libc's own dlsym must be reached by a jump,
 * because it finds the caller's place in the search order from its return address. */
void *lookup_choose_dlsym(void *handle, const char *name);
