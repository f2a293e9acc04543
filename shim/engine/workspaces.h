/* A workspace on each GPU that the program has a context on. They stay open while it runs, since
 * opening one takes as long as all the rest of a snapshot's stall. The gate is closed. */
#pragma once

#include "common/gpu/load.h"
#include "shim/engine/task.h"

extern struct gpus {
    struct workspace on[DEVICES_MAX];
    CUdevice devices[DEVICES_MAX];
    size_t count;
} gpus;

/* Makes the program's first context on that GPU current. */
int gpu_enter(CUdevice device);

/* Makes them match the program's present contexts. Leaves the first GPU's context current, if there
 * is one. */
int gpus_open(void);
void gpus_close(void);

/* The exception: for the program's own thread, inside the gate, which has just made this context.
 * Does nothing if its GPU has a workspace, and leaves a failure for gpus_open to meet again. */
void gpus_open_early(struct object *context);

/* Calls `work` for each GPU that has some of the chunks, with those, all at the same time. It may
 * change their hashes. */
typedef int gpu_work(struct workspace *workspace, struct chunk_list *chunks, void *context);
int gpus_each(const struct chunk_list *chunks, gpu_work *work, void *context);

/* These do that with the functions of common/gpu/load.h. */
int gpus_hash(const struct chunk_list *chunks);
int gpus_load(struct snapshot *snapshot, const struct tier tiers[DEVICES_MAX],
              const struct chunk_list *chunks, struct progress *progress);
int gpus_compare(const struct chunk_list *wanted, struct chunk_list *ret_different);
int gpus_verify(struct snapshot *snapshot, const struct chunk_list *chunks);
