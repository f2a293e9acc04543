/* What one operation borrows on the GPU: our kernels, a stream and pinned staging memory. It takes
 * almost no device memory, so it works on a full card. Use it only while the GPU is otherwise idle
 * and no stream is capturing, from one thread at a time, with its context current. */
#pragma once

#include "common/gpu/driver.h"
#include "common/gpu/kernels.h"
#include "common/store/chunk.h"

#define STAGING_SIZE ((size_t)32 << 20)

struct workspace {
    CUcontext context;
    CUmodule module;
    CUfunction hash, copy;
    CUstream stream;
    unsigned char *staging;
    CUdeviceptr staging_on_device; /* 0 until it is registered */
};

/* Opens it in the current context. Close it even if this fails. */
int workspace_open(struct workspace *workspace);
void workspace_close(struct workspace *workspace);

/* What to look for while hashing; see struct hash_job. */
struct watch {
    const struct watched_range *ranges;
    size_t count;
    uint64_t sighting;
};

/* Hashes the chunks that start at these device addresses. `watch` may be NULL. */
int workspace_hash(struct workspace *workspace, const uint64_t *chunks, size_t count,
                   struct watch *watch, struct hash *ret_hashes);

/* Zeroes the device memory of each job's `to` and `size`. */
int workspace_clear(struct workspace *workspace, const struct copy_job *jobs, size_t count);

/* Copies many pieces of device memory (`from`) to ordinary host memory (`to`). */
int workspace_gather(struct workspace *workspace, const struct copy_job *jobs, size_t count);
