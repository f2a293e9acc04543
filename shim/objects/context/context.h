/* Primary and created contexts. */
#pragma once

#include <pthread.h>

#include "shim/objects/object.h"

#define DEVICES_MAX 64

/* No context is retained or ended while this is held. It is recursive, because the program's
 * destructors run under it. */
extern pthread_mutex_t context_lifetime_lock;

/* The set of devices on which the program has ever asked for a context. */
extern _Atomic uint64_t context_devices;

/* The calling thread's context, or NULL if it has none that we know. */
struct object *context_current(void);
struct object *context_or_current(CUcontext handle);

/* An active one, for a call that needs none of the program's: the current one if it can. */
struct object *context_any(void);

/* The current one, for a hook that has just made an object: having no owner for it rules snapshots
 * out. */
struct object *context_of_new_object(const char *call);

/* Whether it is a context that holds the GPU. A primary one outlives its resets and releases. */
bool context_is_active(const struct object *object);

/* Whether the program has yet to release it. Safe at any time. */
bool context_is_held(const struct object *context);

/* Waits for all the work queued in the context so far, without disturbing a stream capture.
 * Returns CUDA_ERROR_NOT_READY at the deadline (0 for none), and
 * CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED at once if a capture is open. */
CUresult context_wait(struct object *context, uint64_t deadline_ns);

/* Destroys it for a suspend. What it owns stays in the log. */
int context_tear_down(struct object *context);

/* Whether a replay has ever made a context. */
extern atomic_bool contexts_replayed;

/* Called by the hook that has made one. It gets NULL if that could not be logged. */
extern void (*const context_on_created)(struct object *context);
