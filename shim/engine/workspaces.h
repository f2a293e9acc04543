/* A workspace on each GPU that the program has a context on. They stay open while it runs, since
 * opening one takes as long as all the rest of a snapshot's stall. The gate is closed. */
#pragma once

#include "common/gpu/load.h"
#include "shim/engine/operation_task.h"

extern struct workspaces {
    struct workspace on[DEVICES_MAX];
    CUdevice devices[DEVICES_MAX];
    size_t count;
} workspaces;

/* Makes the program's first context on that GPU current. */
int workspaces_enter(CUdevice device);

static inline int workspaces_enter_first(void) {
    return workspaces.count ? workspaces_enter(workspaces.devices[0]) : 0;
}

/* Makes them match the program's present contexts. Leaves the first GPU's context current, if there
 * is one. */
int workspaces_open(void);
void workspaces_close(void);

/* Gives each a share of the CPUs by its memory, out of the job's or else the process's. Opening
 * them does the latter. */
void workspaces_share_cpus(uint64_t job_bytes);

/* The exception: for the program's own thread, inside the gate, which has just made this context.
 * Does nothing if its GPU has a workspace, and leaves a failure for workspaces_open to meet again.
 * A member of a pool needs this, since the GPU is full when it is asked to leave. */
void workspaces_open_early(struct object *context);

/* Calls `work` for each GPU that has some of the chunks, with those, all at the same time. It may
 * change their hashes. */
typedef int gpu_work(struct workspace *workspace, struct chunk_list *chunks, void *context);
int workspaces_each(const struct chunk_list *chunks, gpu_work *work, void *context);

/* These do that with the functions of common/gpu/load.h. */
int workspaces_compare(const struct chunk_list *wanted, struct chunk_list *ret_different);
int workspaces_verify(struct snapshot *snapshot, const struct chunk_list *chunks);
