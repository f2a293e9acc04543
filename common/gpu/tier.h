/* Coded chunks in host memory, which the GPU reads and decodes with no help from the CPU. A tier is
 * a cache, named by content: whatever it lacks comes from the store. Start from {0}. */
#pragma once

#include "common/gpu/pipeline.h"

struct tier {
    struct tier_piece *pieces;
    size_t count, capacity;
    struct index index;
    _Atomic uint64_t bytes;
};

/* Makes it hold as many of the chunks as `room` allows, and little else. Takes what it then
 * occupies from `room`, which other tiers may share. It must be freed if this fails. */
int tier_keep(struct tier *tier, struct workspace *workspace, const struct chunk_list *chunks,
              _Atomic uint64_t *room, struct progress *progress);

/* Loads those that it has, and lists the rest. Does not check them: hash them afterwards. It stays
 * pinned, since undoing that takes half as long as the load. */
int tier_load(struct tier *tier, struct workspace *workspace, const struct chunk_list *chunks,
              struct chunk_list *ret_rest, struct progress *progress);

/* The context that it was loaded in is current, or else has ended. */
void tier_unpin(struct tier *tier, bool context_lives);

/* It must not be pinned. */
void tier_free(struct tier *tier);
