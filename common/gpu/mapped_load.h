/* Lets the GPU read packs where they lie in tmpfs, which takes a quarter of the CPU time that
 * copying them does. But the driver registers one at a time, so copying wins from five CPUs on. */
#pragma once

#include "common/gpu/pipeline.h"

#define MAPPED_LOAD_CPUS_MAX 4

/* Loads the chunks that are worth it, unchecked, and lists the others. None may be zeros. */
int mapped_load(struct workspace *workspace, const struct chunk_list *chunks,
                struct snapshot *snapshot, struct progress *progress, struct chunk_list *ret_rest);
