/* Coded chunks in locked huge pages of host memory. A tier is a cache, named by content: whatever
 * it lacks comes from the store. Start from {0}.
 *
 * It is not registered with the driver, so threads copy it into the pipeline's slots. Registration
 * ends with the context, and redoing it is no faster than the link and blocks the loading of code.
 * VMM memory on the host is slow to make, and the driver's checkpoint cannot restore it. */
#pragma once

#include "common/gpu/pipeline.h"

struct tier {
    struct tier_piece *pieces;
    size_t count, capacity;
    struct index index;
    _Atomic uint64_t bytes;
};

/* What tiers may still take between them. */
struct tier_space {
    _Atomic uint64_t bytes;
    uint64_t headroom_bytes; /* of the host's available memory, which others may be taking too */
};

/* Makes it hold as many of the chunks as `space` allows, and little else. Takes what it then
 * occupies from `space`. It must be freed if this fails. */
int tier_keep(struct tier *tier, struct workspace *workspace, const struct chunk_list *chunks,
              struct tier_space *space, struct progress *progress);

/* As pipeline_load(), but reads the snapshot only for what it lacks. */
int tier_load(const struct tier *tier, struct workspace *workspace, const struct chunk_list *chunks,
              struct snapshot *snapshot, struct progress *progress);

void tier_free(struct tier *tier);
