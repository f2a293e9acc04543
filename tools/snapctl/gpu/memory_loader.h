/* One member's memory on one GPU, while it is in snapctl's hands. Each region has a handle of its
 * own, as it had in the original. */
#pragma once

#include "common/gpu/load.h"
#include "common/protocol/protocol.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/gpu/io_path.h"

/* Start from {0}, and free it whatever the result. */
struct gpu_memory {
    CUdevice device;
    struct log log;
    const struct record **regions; /* by address */
    size_t region_count;
    uint64_t region_bytes;
    uint64_t context_bytes; /* what the member needs beside them */

    CUdeviceptr window; /* where they lie here, side by side */
    CUmemGenericAllocationHandle *handles;
    size_t handle_count, exported_count;
    uint64_t mapped_bytes;
    struct chunk_list chunks;
};

int gpu_memory_read(struct gpu_memory *memory, struct snapshot *snapshot, const struct blob *log,
                    const struct share *share);

/* Needs no context. */
int gpu_memory_allocate(struct gpu_memory *memory);

/* Maps, loads and verifies it, in the workspace's context, which is current. */
int gpu_memory_load(struct gpu_memory *memory, struct workspace *workspace, struct io_path *io_path,
                    struct progress *progress);

/* Fills a list with descriptors of the next regions. It is empty after the last. */
int gpu_memory_export(struct gpu_memory *memory, struct fd_list *fd_list);

void gpu_memory_free(struct gpu_memory *memory);
