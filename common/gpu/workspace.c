#include "common/gpu/workspace.h"

#include <errno.h>
#include <sys/mman.h>

#include "common/base/numa.h"
#include "common/base/util.h"
#include "kernels_image.h"

#define HASH_BATCH ((size_t)32768)
#define JOBS_PER_LAUNCH 65536
#define GATHERED_PIECE_MAX (256 * KIB) /* larger pieces are worth a copy of their own */

__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        "kernels_image: .incbin \"" KERNELS_IMAGE "\"\n"
        ".popsection");
__attribute__((visibility("hidden"))) extern const unsigned char kernels_image[];

/* Huge pages register many times faster than cuMemHostAlloc allocates. */
int workspace_map(const struct workspace *workspace, size_t size, unsigned char **ret_pages) {
    unsigned char *pages = *ret_pages = huge_map(size);
    if (!pages)
        return fail_errno(errno, "cannot map %s of host memory", size_text(size).text);
    (void)madvise(pages, size, MADV_DONTFORK);
    node_prefer(pages, size, workspace->node);
    return 0;
}

static int map_staging(struct workspace *workspace) {
    TRY(workspace_map(workspace, STAGING_SIZE, &workspace->staging));
    TRY(DRIVER_CALL(cuMemHostRegister_v2, workspace->staging, STAGING_SIZE,
                    CU_MEMHOSTREGISTER_DEVICEMAP));
    workspace->staging_on_device = (uintptr_t)workspace->staging;
    return DRIVER_CALL(cuMemHostGetDevicePointer_v2, &workspace->staging_on_device,
                       workspace->staging, 0);
}

static int load_kernels(struct workspace *workspace) {
    TRY(DRIVER_CALL(cuModuleLoadData, &workspace->module, kernels_image));
    CUmodule module = workspace->module;
    TRY(DRIVER_CALL(cuModuleGetFunction, &workspace->hash, module, "gpusnap_hash"));
    TRY(DRIVER_CALL(cuModuleGetFunction, &workspace->copy, module, "gpusnap_copy"));
    TRY(DRIVER_CALL(cuModuleGetFunction, &workspace->encode, module, "gpusnap_encode_floats"));
    return DRIVER_CALL(cuModuleGetFunction, &workspace->decode, module, "gpusnap_decode_floats");
}

int workspace_open(struct workspace *workspace) {
    *workspace = (struct workspace){0};
    TRY(DRIVER_CALL(cuCtxGetCurrent, &workspace->context));
    TRY(DRIVER_CALL(cuCtxGetDevice, &workspace->device));
    if (driver.cuDeviceGetAttribute(&workspace->node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID,
                                    workspace->device) != CUDA_SUCCESS)
        workspace->node = -1;
    TRY(DRIVER_CALL(cuStreamCreate, &workspace->stream, CU_STREAM_NON_BLOCKING));
    TRY(DRIVER_CALL(cuStreamCreate, &workspace->side_stream, CU_STREAM_NON_BLOCKING));
    TRY(load_kernels(workspace));
    return map_staging(workspace);
}

void workspace_close(struct workspace *workspace) {
    driver_end_stream(workspace->stream);
    driver_end_stream(workspace->side_stream);
    if (workspace->module)
        (void)driver.cuModuleUnload(workspace->module);
    /* Pages that the driver still takes for pinned must not be handed out again. */
    if (workspace->staging_on_device && driver.cuMemHostUnregister(workspace->staging))
        workspace->staging = NULL;
    workspace_abandon(workspace);
}

void workspace_abandon(struct workspace *workspace) {
    if (workspace->staging)
        (void)munmap(workspace->staging, STAGING_SIZE);
    *workspace = (struct workspace){0};
}

static int launch(CUfunction kernel, size_t blocks, CUstream stream, void **parameters) {
    _Static_assert(FLOATS_LANES == KERNEL_BLOCK_THREADS, "all the kernels have one shape");
    return DRIVER_CALL(cuLaunchKernel, kernel, (unsigned)blocks, 1, 1, KERNEL_BLOCK_THREADS, 1, 1,
                       0, stream, parameters, NULL);
}

int workspace_code(const struct workspace *workspace, CUfunction kernel,
                   const struct floats_job *jobs, size_t count, CUstream stream) {
    return launch(kernel, count, stream,
                  (void *[]){&(CUdeviceptr){workspace_address_of(workspace, jobs)}});
}

/* After a failure no kernel may be left running, as its memory may be about to go. */
static int settled(const struct workspace *workspace, int result) {
    if (result < 0) {
        (void)driver.cuStreamSynchronize(workspace->stream);
        (void)driver.cuStreamSynchronize(workspace->side_stream);
    }
    return result;
}

/* How staging is used for hashing. */
struct hashing {
    struct lane {
        struct hash hashes[HASH_BATCH];
        uint64_t chunks[HASH_BATCH];
    } lanes[2];
    uint64_t sighting;
    struct watched_range watched[];
};

/* Batches alternate between two streams, so the GPU stays busy while the CPU moves their lists. */
static int hash_in_batches(struct workspace *workspace, struct hash_feed feed,
                           struct watch *watch) {
    struct hashing *staged = (struct hashing *)workspace->staging;
    const size_t watched_count = watch ? watch->count : 0;
    if (watched_count > (STAGING_SIZE - sizeof *staged) / sizeof *staged->watched)
        return fail(OUTCOME_REFUSED, "the program has over a million device globals");
    staged->sighting = 0;
    if (watched_count)
        memcpy(staged->watched, watch->ranges, watched_count * sizeof *staged->watched);

    size_t counts[2] = {0};
    for (size_t batch = 0; batch == 0 || counts[0] || counts[1]; batch++) {
        struct lane *lane = &staged->lanes[batch % 2];
        size_t *count = &counts[batch % 2];
        CUstream stream = batch % 2 ? workspace->side_stream : workspace->stream;
        if (*count) {
            TRY(DRIVER_CALL(cuStreamSynchronize, stream));
            TRY(feed.take(feed.context, lane->chunks, lane->hashes, *count));
        }
        if (!(*count = feed.list(feed.context, lane->chunks, HASH_BATCH)))
            continue;
        struct hash_job job = {
            .chunks = workspace_address_of(workspace, lane->chunks),
            .hashes = workspace_address_of(workspace, lane->hashes),
            .count = *count,
            .watched = workspace_address_of(workspace, staged->watched),
            .watched_count = watched_count,
            .sighting = workspace_address_of(workspace, &staged->sighting),
            .top_low = watched_count ? (uint32_t)(watch->ranges[0].start >> 32) : 0,
            .top_high = watched_count ? (uint32_t)(watch->ranges[watched_count - 1].end >> 32) : 0,
        };
        TRY(launch(workspace->hash, howmany(job.count, HASH_CHUNKS_PER_BLOCK), stream,
                   (void *[]){&job}));
    }
    if (watch)
        watch->sighting = staged->sighting;
    return 0;
}

int workspace_hash_feed(struct workspace *workspace, struct hash_feed feed, struct watch *watch) {
    return settled(workspace, hash_in_batches(workspace, feed, watch));
}

/* What is left of each. */
struct arrays {
    const uint64_t *chunks, *end;
    struct hash *hashes;
};

static size_t list_from_array(void *context, uint64_t *ret_chunks, size_t most) {
    struct arrays *arrays = context;
    size_t count = MIN(most, (size_t)(arrays->end - arrays->chunks));
    memcpy(ret_chunks, arrays->chunks, count * sizeof *ret_chunks);
    arrays->chunks += count;
    return count;
}

static int take_into_array(void *context, const uint64_t *chunks, const struct hash *hashes,
                           size_t count) {
    struct arrays *arrays = context;
    (void)chunks;
    arrays->hashes = mempcpy(arrays->hashes, hashes, count * sizeof *hashes);
    return 0;
}

int workspace_hash(struct workspace *workspace, const uint64_t *chunks, size_t count,
                   struct watch *watch, struct hash *ret_hashes) {
    struct arrays arrays = {chunks, chunks + count, ret_hashes};
    return workspace_hash_feed(
        workspace, (struct hash_feed){list_from_array, take_into_array, &arrays}, watch);
}

/* Runs the jobs at the start of staging. */
static int run_copies(struct workspace *workspace, uint64_t count) {
    if (count == 0)
        return 0;
    TRY(launch(workspace->copy, count, workspace->stream,
               (void *[]){&workspace->staging_on_device, &count}));
    return settled(workspace, DRIVER_CALL(cuStreamSynchronize, workspace->stream));
}

int workspace_copy(struct workspace *workspace, const struct copy_job *jobs, size_t count) {
    for (size_t done = 0; done < count; done += JOBS_PER_LAUNCH) {
        size_t batch = MIN(JOBS_PER_LAUNCH, count - done);
        memcpy(workspace->staging, jobs + done, batch * sizeof *jobs);
        TRY(run_copies(workspace, batch));
    }
    return 0;
}

/* Gathers as many of the first jobs as staging holds, and returns how many. */
static int gather_some(struct workspace *workspace, const struct copy_job *jobs, size_t count) {
    struct copy_job *staged = (struct copy_job *)workspace->staging;
    size_t taken = 0, used = JOBS_PER_LAUNCH * sizeof *staged;
    for (; taken < MIN(count, JOBS_PER_LAUNCH); taken++) {
        const struct copy_job *job = &jobs[taken];
        if (job->size > GATHERED_PIECE_MAX || used + job->size > STAGING_SIZE)
            break;
        staged[taken] =
            (struct copy_job){workspace->staging_on_device + used, job->from, job->size};
        used += round_up(job->size, 16);
    }
    if (taken == 0) {
        TRY(DRIVER_CALL(cuMemcpyDtoH_v2, (void *)jobs->to, jobs->from, jobs->size));
        return 1;
    }
    TRY(run_copies(workspace, taken));
    for (size_t i = 0; i < taken; i++)
        memcpy((void *)jobs[i].to,
               workspace->staging + (staged[i].to - workspace->staging_on_device), jobs[i].size);
    return (int)taken;
}

int workspace_gather(struct workspace *workspace, const struct copy_job *jobs, size_t count) {
    for (size_t done = 0; done < count;) {
        int taken = gather_some(workspace, jobs + done, count - done);
        TRY(taken);
        done += (size_t)taken;
    }
    return 0;
}
