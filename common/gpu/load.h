/* Puts stored chunks into device memory, and checks that they are there. */
#pragma once

#include "common/gpu/ram_tier.h"

/* Ranges for workspace_copy(). Start from {0}. */
struct clearing {
    struct copy_job *items;
    size_t count, capacity;
};

int clearing_add(struct clearing *jobs, uint64_t start, uint64_t end);
void clearing_free(struct clearing *jobs);

/* Appends the chunks of a blob that belongs at `address` to a list that has room for them. */
int chunks_append(struct snapshot *snapshot, const struct blob *content, uint64_t address,
                  struct chunk_list *chunks);

/* `tier` may be NULL. */
int chunks_load(struct workspace *workspace, struct snapshot *snapshot, const struct tier *tier,
                const struct chunk_list *chunks, struct progress *progress);

/* Lists the chunks that device memory does not hold as `wanted` has them. */
int chunks_compare(struct workspace *workspace, const struct chunk_list *wanted,
                   struct chunk_list *ret_different);

/* Fails as damaged unless device memory holds exactly these chunks. Blames the snapshot that they
 * came from, unless that is NULL. */
int chunks_verify(struct workspace *workspace, struct snapshot *snapshot,
                  const struct chunk_list *chunks);

/* The same for chunks that came by another way: those that are wrong are counted, and loaded from
 * the snapshot, before that is blamed. */
int chunks_mend(struct workspace *workspace, struct snapshot *snapshot,
                const struct chunk_list *chunks, struct progress *progress,
                size_t *ret_wrong_count);
