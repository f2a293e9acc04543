/* A workspace on each GPU that the program has a context on. The gate is closed. */
#pragma once

#include "common/gpu/chunks.h"
#include "shim/engine/steps.h"

/* Makes the program's first context on that GPU current. */
int gpu_enter(CUdevice device);

/* Close them even if this fails. Leaves the first GPU's context current, if there is one. */
int gpus_open(struct gpus *gpus);
void gpus_close(struct gpus *gpus);

/* Calls `work` for each GPU that has some of the chunks, with those, all at the same time. It may
 * change their hashes. */
typedef int gpu_work(struct workspace *workspace, struct chunk_list *chunks, void *context);
int gpus_each(struct gpus *gpus, const struct chunk_list *chunks, gpu_work *work, void *context);

/* These do that with the functions of common/gpu/chunks.h. */
int gpus_load(struct gpus *gpus, struct snapshot *snapshot, const struct chunk_list *chunks,
              struct progress *progress);
int gpus_compare(struct gpus *gpus, const struct chunk_list *wanted,
                 struct chunk_list *ret_different);
int gpus_verify(struct gpus *gpus, struct snapshot *snapshot, const struct chunk_list *chunks);
