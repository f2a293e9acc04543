/* The blocks that a pool keeps for reuse. Each has an event that says when the stream that freed it
 * is done with it. The caller has one lock for all of these, and makes sure that a stream capture
 * does not mind queries. Start from {0}. */
#pragma once

#include "shim/objects/object.h"

struct free_list {
    struct size_class *classes;
    struct free_block *by_age;
    uint64_t bytes;
};

/* A real stream, as far as order goes. */
struct stream_ref {
    CUstream stream;
    CUcontext context;
    unsigned long long id;
};

CUresult stream_ref_of(CUstream real, struct stream_ref *ret_ref);

/* `lane` is NULL if no queued work uses the block. */
CUresult free_list_add(struct free_list *free_list, struct object *block,
                       const struct stream_ref *ref);

/* One with the same footprint as `size` that is safe to use on the lane, or NULL. */
struct object *free_list_take(struct free_list *free_list, uint64_t size,
                              const struct stream_ref *ref);

/* Frees the oldest until `keep` bytes are left, passing over those in use. */
void free_list_trim(struct free_list *free_list, uint64_t keep);

void free_list_end_context(struct free_list *free_list, CUcontext real);

/* Of all pools: destroys the events that are kept for reuse, or forgets an ended context's. */
void free_list_drop_events(CUcontext ended);
