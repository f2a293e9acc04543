/* The process's RAM tier: a part for each GPU, under one limit. The store has all that it has, so
 * nothing that goes wrong with it fails an operation. */
#pragma once

#include "shim/engine/operation_task.h"
#include "shim/engine/workspaces.h"

/* Keeps as much of device memory as the limit and the host allow. A limit of 0 frees it all. */
void ram_tier_keep(const struct chunk_list *chunks, uint64_t limit, struct progress *progress);

/* Loads from the tier where it can, and then mends from the store what arrived damaged. */
int ram_tier_load(struct snapshot *snapshot, const struct chunk_list *chunks,
                  struct progress *progress);
int ram_tier_verify(struct snapshot *snapshot, const struct chunk_list *chunks,
                    struct progress *progress);

/* Safe at any time. */
uint64_t ram_tier_bytes(void);

/* The most that this suspend or dump may keep. */
uint64_t ram_tier_limit(const struct task *task);
