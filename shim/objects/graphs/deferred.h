/* A replay leaves the instantiated graphs until the program runs again, since a first request uses
 * few of thousands. Whoever needs them builds them: a call that takes one, a call that could change
 * what they refer to, and the engine's thread between operations. A lease keeps their GPU memory
 * from other processes meanwhile. */
#pragma once

#include "shim/objects/object.h"

enum deferral {
    DEFERRAL_NONE, /* none is left to build */
    DEFERRAL_LEASED,
    DEFERRAL_UNLEASED, /* the GPU is so full that they are taking the leased memory */
};

extern _Atomic enum deferral deferral;

/* The last replay deferred them, and the program has changed nothing that they refer to since. So
 * their last dry run holds. It is so for as long as any is left. */
extern atomic_bool execs_are_unchanged;

/* Defers all that are torn down, unless memory is too short for that. The gate is closed. */
bool deferred_start(void);

/* Builds all that are left. One that fails is tried again by each call that takes it. */
void deferred_build_all(void);

/* Builds one unless that is paused, and returns whether to go on. */
bool deferred_build_in_background(void);
void deferred_pause(bool pauses);

/* Before a call that could change what they refer to. */
void deferred_finish(void);

/* For a teardown of their contexts. */
void deferred_cancel(void);

/* Before a call that changes a kernel or ends an event. Accepts NULL. */
void deferred_finish_if_using(struct object *object);

/* Before any other call. One that spares them changes nothing that they refer to. */
static inline void deferred_finish_unless(bool is_sparing) {
    if (__builtin_expect(is_sparing ? deferral == DEFERRAL_UNLEASED : execs_are_unchanged, 0))
        deferred_finish();
}

/* Before a call that takes this one. Anything but success is that call's result. */
CUresult deferred_build(CUgraphExec handle);
