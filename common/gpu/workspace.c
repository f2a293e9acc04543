#include "common/gpu/workspace.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/util.h"
#include "kernels_image.h"

#define HUGE_PAGE (2 * MIB)
#define JOBS_PER_LAUNCH 65536
#define GATHERED_PIECE_MAX (256 * KIB) /* larger pieces are worth a copy of their own */

__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        "kernels_image: .incbin \"" KERNELS_IMAGE "\"\n"
        ".popsection");
__attribute__((visibility("hidden"))) extern const unsigned char kernels_image[];

/* Huge pages register many times faster than cuMemHostAlloc allocates. */
static int map_staging(struct workspace *workspace) {
    unsigned char *area = mmap(NULL, STAGING_SIZE + HUGE_PAGE, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return fail_errno(errno, "cannot map %s of staging memory", size_text(STAGING_SIZE).text);
    size_t slack = round_up((uintptr_t)area, HUGE_PAGE) - (uintptr_t)area;
    if (slack)
        (void)munmap(area, slack);
    workspace->staging = area + slack;
    (void)munmap(workspace->staging + STAGING_SIZE, HUGE_PAGE - slack);
    (void)madvise(workspace->staging, STAGING_SIZE, MADV_HUGEPAGE);
    (void)madvise(workspace->staging, STAGING_SIZE, MADV_DONTFORK);

    TRY(DRIVER_CALL(cuMemHostRegister_v2, workspace->staging, STAGING_SIZE,
                    CU_MEMHOSTREGISTER_DEVICEMAP));
    workspace->staging_on_device = (uintptr_t)workspace->staging;
    return DRIVER_CALL(cuMemHostGetDevicePointer_v2, &workspace->staging_on_device,
                       workspace->staging, 0);
}

int workspace_open(struct workspace *workspace) {
    *workspace = (struct workspace){0};
    TRY(DRIVER_CALL(cuCtxGetCurrent, &workspace->context));
    TRY(DRIVER_CALL(cuStreamCreate, &workspace->stream, CU_STREAM_NON_BLOCKING));
    TRY(DRIVER_CALL(cuModuleLoadData, &workspace->module, kernels_image));
    TRY(DRIVER_CALL(cuModuleGetFunction, &workspace->hash, workspace->module, "gpusnap_hash"));
    TRY(DRIVER_CALL(cuModuleGetFunction, &workspace->copy, workspace->module, "gpusnap_copy"));
    return map_staging(workspace);
}

void workspace_close(struct workspace *workspace) {
    if (workspace->stream) {
        (void)driver.cuStreamSynchronize(workspace->stream);
        (void)driver.cuStreamDestroy_v2(workspace->stream);
    }
    if (workspace->module)
        (void)driver.cuModuleUnload(workspace->module);
    /* Pages that the driver still takes for pinned must not be handed out again. */
    bool pinned = workspace->staging_on_device && driver.cuMemHostUnregister(workspace->staging);
    if (workspace->staging && !pinned)
        (void)munmap(workspace->staging, STAGING_SIZE);
    *workspace = (struct workspace){0};
}

static int run(struct workspace *workspace, CUfunction kernel, size_t blocks, void **parameters) {
    TRY(DRIVER_CALL(cuLaunchKernel, kernel, (unsigned)blocks, 1, 1, KERNEL_BLOCK_THREADS, 1, 1, 0,
                    workspace->stream, parameters, NULL));
    return DRIVER_CALL(cuStreamSynchronize, workspace->stream);
}

int workspace_hash(struct workspace *workspace, const uint64_t *chunks, size_t count,
                   struct watch *watch, struct hash *ret_hashes) {
    /* Staging holds the sighting, the watched ranges, then a batch of hashes and of addresses. */
    const size_t ranges_at = 16, watched_count = watch ? watch->count : 0;
    const size_t hashes_at = ranges_at + watched_count * sizeof(struct watched_range);
    if (hashes_at > STAGING_SIZE / 2)
        return fail(OUTCOME_REFUSED, "the program has over a million device globals");
    const size_t batch = (STAGING_SIZE - hashes_at) / (sizeof(struct hash) + sizeof *chunks);
    const size_t chunks_at = hashes_at + batch * sizeof(struct hash);

    unsigned char *host = workspace->staging;
    CUdeviceptr device = workspace->staging_on_device;
    memset(host, 0, ranges_at);
    if (watched_count)
        memcpy(host + ranges_at, watch->ranges, hashes_at - ranges_at);

    for (size_t done = 0; done < count; done += batch) {
        struct hash_job job = {
            .chunks = device + chunks_at,
            .hashes = device + hashes_at,
            .count = MIN(batch, count - done),
            .watched = device + ranges_at,
            .watched_count = watched_count,
            .sighting = device,
        };
        memcpy(host + chunks_at, chunks + done, job.count * sizeof *chunks);
        TRY(run(workspace, workspace->hash, howmany(job.count, HASH_CHUNKS_PER_BLOCK),
                (void *[]){&job}));
        memcpy(ret_hashes + done, host + hashes_at, job.count * sizeof(struct hash));
    }
    if (watch)
        memcpy(&watch->sighting, host, sizeof watch->sighting);
    return 0;
}

/* Runs the jobs at the start of staging. */
static int run_copies(struct workspace *workspace, uint64_t count) {
    if (count == 0)
        return 0;
    return run(workspace, workspace->copy, count,
               (void *[]){&workspace->staging_on_device, &count});
}

int workspace_clear(struct workspace *workspace, const struct copy_job *jobs, size_t count) {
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
