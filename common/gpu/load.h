/* Puts stored chunks into device memory, and checks that they are there. */
#pragma once

#include "common/gpu/ram_tier.h"
#include "common/object_log/records.h"

/* Ranges for workspace_copy(). Start from {0}. */
struct clearing {
    struct copy_job *items;
    size_t count, capacity;
};

int clearing_add(struct clearing *jobs, uint64_t start, uint64_t end);
void clearing_free(struct clearing *jobs);

/* Lists the regions' stored chunks: at their own addresses, or end to end from `window` if that is
 * not 0. If it folds, long runs of zeros are listed as such. */
int chunks_list(struct snapshot *snapshot, const struct record *const *regions, size_t region_count,
                uint64_t window, bool folds, struct chunk_list *chunks);

/* `tier` may be NULL. */
int chunks_load(struct workspace *workspace, struct snapshot *snapshot, const struct tier *tier,
                const struct chunk_list *chunks, struct progress *progress);

/* Lists the chunks that device memory does not hold as `wanted` has them. Here and below its runs
 * of zeros are left out: chunks_load() sets those itself, from no stored byte. */
int chunks_compare(struct workspace *workspace, const struct chunk_list *wanted,
                   struct chunk_list *ret_different);

/* After chunks_load(), fails as damaged unless device memory holds exactly these chunks. Marks as
 * corrupt the snapshot that they came from, unless that is NULL. */
int chunks_verify(struct workspace *workspace, struct snapshot *snapshot,
                  const struct chunk_list *chunks);

/* The same for chunks that came by another way: those that are wrong are counted, and loaded from
 * the snapshot, before that is marked. */
int chunks_mend(struct workspace *workspace, struct snapshot *snapshot,
                const struct chunk_list *chunks, struct progress *progress,
                size_t *ret_wrong_count);
