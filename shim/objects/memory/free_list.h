/* The blocks that a pool keeps for reuse. Each has an event that says when the stream that freed it
 * is done with it. The caller has one lock for all of these, and makes sure that a stream capture
 * does not mind queries. Start from {0}. */
#pragma once

#include "shim/objects/object.h"

struct spares {
    struct size_class *classes;
    struct spare *by_age;
    uint64_t bytes;
};

/* A real stream, as far as order goes. */
struct lane {
    CUstream stream;
    CUcontext context;
    unsigned long long id;
};

CUresult lane_of(CUstream real, struct lane *ret_lane);

/* `lane` is NULL if no queued work uses the block. */
CUresult spares_add(struct spares *spares, struct object *block, const struct lane *lane);

/* One with the same footprint as `size` that is safe to use on the lane, or NULL. */
struct object *spares_take(struct spares *spares, uint64_t size, const struct lane *lane);

/* Frees the oldest until `keep` bytes are left, passing over those in use. */
void spares_trim(struct spares *spares, uint64_t keep);

void spares_end_context(struct spares *spares, CUcontext real);

/* Of all pools: destroys the events that are kept for reuse, or forgets an ended context's. */
void spares_drop_events(CUcontext ended);
