/* GPUDirect Storage: cuFile reads runs of chunks into small buffers on the GPU, and a kernel puts
 * them in place. */
#pragma once

#include "common/gpu/pipeline.h"

/* Our buffers, and as much as cuFile takes for its own by default. */
#define GDS_DEVICE_BYTES (160 * MIB)

struct gds;

/* Whether the GPU can put the run's chunks in place by itself. */
bool gds_takes(const struct chunk_run *run);

/* Opens cuFile too. Close it even if this fails, in the workspace's context. */
int gds_open(const struct workspace *workspace, struct snapshot *snapshot, struct gds **ret_gds);
void gds_close(struct gds **gds);

/* Loads chunks that it takes, and borrows the workspace's staging memory for that. It goes on past
 * those that cuFile cannot read, and then fails. Hash them all afterwards, whatever the result. */
int gds_load(struct gds *gds, const struct chunk_list *chunks, struct progress *progress);
