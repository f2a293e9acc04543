/* Finds room for the regions that a suspend tore down, maps them, and loads them.
 *
 * Mapping waits until the driver has scrubbed what was freed last, which for an empty cache takes
 * as long as loading the rest. So the sparse regions, which are mostly zeros, are mapped while the
 * dense ones load. */
#pragma once

#include "shim/engine/operation_task.h"

/* Start from the first two. */
struct region_load {
    struct task *task;
    struct snapshot *snapshot;
    struct chunk_list chunks, in_dense, in_sparse;
    struct object **dense; /* by address */
    size_t dense_count;
};

/* Takes no driver. */
int region_load_list(struct region_load *load);

/* Gets room for all the regions, and maps the dense ones. */
int region_load_start(struct region_load *load);

/* Does the rest, and gives the program its own mappings back. */
int region_load_finish(struct region_load *load);
void region_load_free(struct region_load *load);

/* After a resume has run short of memory and been torn down: whether a member of its pool has left.
 */
bool region_load_await_departure(struct task *task);

/* On one GPU, or with -1 on all. */
uint64_t regions_torn_down_bytes(CUdevice device);
