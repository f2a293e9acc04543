/* What our work takes on the GPU: our kernels, a stream and pinned staging memory. It takes
 * almost no device memory, so it works on a full card. Open and close it only while the GPU is
 * otherwise idle. Use it with its context current, and its staging from one thread at a time. */
#pragma once

#include "common/base/chunk.h"
#include "common/base/huge_pages.h"
#include "common/codec/floats.h"
#include "common/gpu/driver.h"
#include "common/gpu/kernel_arguments.h"

#define STAGING_SIZE ((size_t)34 << 20)

struct workspace {
    CUcontext context;
    CUdevice device;
    int node;         /* the GPU's NUMA node, or negative */
    double cpu_share; /* of the CPUs, while other GPUs are busy too; 0 for all */
    CUmodule module;
    CUfunction hash, copy, encode, decode;
    CUstream stream, side_stream;
    unsigned char *staging;
    CUdeviceptr staging_on_device; /* 0 until it is registered */
};

/* Opens it in the current context. Close it even if this fails. */
int workspace_open(struct workspace *workspace);
void workspace_close(struct workspace *workspace);

/* Closes one whose context has ended. */
void workspace_abandon(struct workspace *workspace);

/* Where the GPU sees a part of staging. */
static inline CUdeviceptr workspace_address_of(const struct workspace *workspace,
                                               const void *staged) {
    return workspace->staging_on_device +
           (uint64_t)((const unsigned char *)staged - workspace->staging);
}

/* Maps huge pages near the GPU, which a forked child does not get. `size` is a multiple of one. */
int workspace_map(const struct workspace *workspace, size_t size, unsigned char **ret_pages);

/* Queues `encode` or `decode` for jobs that lie in staging. Any thread may call it. */
int workspace_code(const struct workspace *workspace, CUfunction kernel,
                   const struct floats_job *jobs, size_t count, CUstream stream);

/* What to look for while hashing; see struct hash_job. */
struct watch {
    const struct watched_range *ranges;
    size_t count;
    uint64_t sighting;
};

/* Chunks to hash, a batch at a time. Both calls come while the GPU works on another batch. */
struct hash_feed {
    size_t (*list)(void *context, uint64_t *ret_chunks, size_t most); /* 0 at the end */
    int (*take)(void *context, const uint64_t *chunks, const struct hash *hashes, size_t count);
    void *context;
};

/* `watch` may be NULL. */
int workspace_hash_feed(struct workspace *workspace, struct hash_feed feed, struct watch *watch);

/* The same for the chunks that start at these device addresses. */
int workspace_hash(struct workspace *workspace, const uint64_t *chunks, size_t count,
                   struct watch *watch, struct hash *ret_hashes);

/* Carries out jobs within device memory. */
int workspace_copy(struct workspace *workspace, const struct copy_job *jobs, size_t count);

/* Copies many pieces of device memory (`from`) to ordinary host memory (`to`). */
int workspace_gather(struct workspace *workspace, const struct copy_job *jobs, size_t count);
