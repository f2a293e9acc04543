#include "shim/engine/workspaces.h"

#include "common/base/util.h"
#include "shim/engine/replay.h"

struct workspaces workspaces;

static unsigned long long context_ids[DEVICES_MAX];

int workspaces_enter(CUdevice device) {
    FOR_EACH_OF(object, RECORD_CONTEXT)
        if (context_is_active(object) && object->record.context.device == (uint64_t)device)
            return enter_context_of(object);
    return fail(OUTCOME_REFUSED, "the program has memory on GPU %d, and no context to read it in",
                device);
}

enum context_fate {
    CONTEXT_LIVES,
    CONTEXT_HAS_ENDED,
    CONTEXT_IS_SILENT,
};

/* A primary context keeps its handle through a reset, but not its id. */
static enum context_fate fate_of_context(CUdevice device) {
    unsigned long long id;
    const struct object *context = object_of_real(workspaces.on[device].context);
    if (!context || !context_is_active(context))
        return CONTEXT_HAS_ENDED;
    if (driver.cuCtxGetId(context->real, &id) != CUDA_SUCCESS)
        return CONTEXT_IS_SILENT;
    return id == context_ids[device] ? CONTEXT_LIVES : CONTEXT_HAS_ENDED;
}

static void close_workspace(CUdevice device) {
    struct workspace *workspace = &workspaces.on[device];
    if (!workspace->context)
        return;
    enum context_fate fate = fate_of_context(device);
    if (fate == CONTEXT_HAS_ENDED)
        workspace_abandon(workspace);
    else if (fate == CONTEXT_LIVES && driver.cuCtxSetCurrent(workspace->context) == CUDA_SUCCESS)
        workspace_close(workspace);
    else /* its staging stays mapped, since the GPU may still be using that */
        *workspace = (struct workspace){0};
}

static int open_workspace(struct object *context, CUdevice device) {
    if (workspaces.on[device].context == context->real && fate_of_context(device) == CONTEXT_LIVES)
        return 0;
    close_workspace(device);
    TRY(enter_context_of(context));
    TRY(DRIVER_CALL(cuCtxGetId, context->real, &context_ids[device]));
    int result = workspace_open(&workspaces.on[device]);
    if (result < 0)
        workspace_close(&workspaces.on[device]);
    return result;
}

void workspaces_share_cpus(uint64_t job_bytes) {
    uint64_t bytes[DEVICES_MAX] = {0}, total = 0;
    FOR_EACH_OF(object, RECORD_REGION) {
        if (object_is_saved_as(object, RECORD_BIT(REGION))) {
            bytes[object->record.memory.device] += object->record.memory.size;
            total += object->record.memory.size;
        }
    }
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        workspaces.on[device].cpu_share =
            (double)bytes[device] / (double)MAX(MAX(total, job_bytes), 1);
}

int workspaces_open(void) {
    bool is_used[DEVICES_MAX] = {0};
    workspaces.count = 0;
    FOR_EACH_OF(object, RECORD_CONTEXT) {
        if (!context_is_active(object) || is_used[object->record.context.device])
            continue;
        CUdevice device = (CUdevice)object->record.context.device;
        TRY(open_workspace(object, device));
        is_used[device] = true;
        workspaces.devices[workspaces.count++] = device;
    }
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        if (!is_used[device])
            close_workspace(device);
    FOR_EACH_OF(object, RECORD_REGION)
        if (object_is_saved_as(object, RECORD_BIT(REGION)) &&
            !is_used[object->record.memory.device])
            return workspaces_enter((CUdevice)object->record.memory.device);
    workspaces_share_cpus(0);
    return workspaces.count ? workspaces_enter(workspaces.devices[0]) : 0;
}

void workspaces_open_early(struct object *context) {
    LOCK_SCOPE(&context_lifetime_lock);
    CUdevice device = (CUdevice)context->record.context.device;
    if (device >= DEVICES_MAX ||
        (workspaces.on[device].context && fate_of_context(device) != CONTEXT_HAS_ENDED) ||
        driver.cuCtxPushCurrent_v2(context->real) != CUDA_SUCCESS)
        return;
    RELAXED_SCOPE();
    (void)open_workspace(context, device);
    (void)driver.cuCtxPopCurrent_v2(&(CUcontext){0});
}

void workspaces_close(void) {
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        close_workspace(device);
    workspaces.count = 0;
}

struct division {
    gpu_work *work;
    void *context;
    struct object **regions;
    size_t region_count;
    struct chunk_list parts[DEVICES_MAX];
};

static void division_free(struct division *division) {
    free(division->regions);
    for (size_t device = 0; device < DEVICES_MAX; device++)
        chunk_list_free(&division->parts[device]);
}

static int compare_with_region(const void *chunk, const void *region) {
    return records_compare_ranges(chunk, *(struct object *const *)region);
}

static struct chunk_list *part_with(struct division *division, uint64_t address) {
    struct object **region =
        bsearch(&(struct record){.handle = address, .memory.size = 1}, division->regions,
                division->region_count, sizeof *region, compare_with_region);
    return &division
                ->parts[region ? (CUdevice)(*region)->record.memory.device : workspaces.devices[0]];
}

static int work_on(struct workspace *workspace, struct chunk_list *chunks, gpu_work *work,
                   void *context) {
    if (chunks->count + chunks->run_count == 0)
        return 0;
    TRY(DRIVER_CALL(cuCtxSetCurrent, workspace->context));
    return work(workspace, chunks, context);
}

static int work_on_part(void *argument, unsigned index) {
    struct division *division = argument;
    CUdevice device = workspaces.devices[index];
    return work_on(&workspaces.on[device], &division->parts[device], division->work,
                   division->context);
}

int workspaces_each(const struct chunk_list *chunks, gpu_work *work, void *context) {
    if (workspaces.count < 2) {
        struct chunk_list all = *chunks;
        return work_on(&workspaces.on[workspaces.devices[0]], &all, work, context);
    }
    CLEANUP(division_free)
    struct division division = {.work = work, .context = context};
    size_t counts[DEVICES_MAX] = {0};
    TRY(objects_by_address(RECORD_BIT(REGION), &division.regions, &division.region_count));
    for (size_t i = 0; i < chunks->count; i++)
        counts[part_with(&division, chunks->addresses[i]) - division.parts]++;
    for (size_t device = 0; device < DEVICES_MAX; device++)
        TRY(chunk_list_reserve(&division.parts[device], counts[device]));
    for (size_t i = 0; i < chunks->count; i++)
        chunk_list_add(part_with(&division, chunks->addresses[i]), chunks->addresses[i],
                       chunks->hashes[i]);
    for (size_t i = 0; i < chunks->run_count; i++)
        TRY(chunk_list_add_run(part_with(&division, chunks->zero_runs[i].start),
                               chunks->zero_runs[i]));

    TRY(run_parallel((unsigned)workspaces.count, work_on_part, &division));
    for (size_t i = chunks->count; i-- > 0;) {
        struct chunk_list *part = part_with(&division, chunks->addresses[i]);
        chunks->hashes[i] = part->hashes[--part->count];
    }
    return 0;
}

static int hash(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    (void)context;
    return workspace_hash(workspace, chunks->addresses, chunks->count, NULL, chunks->hashes);
}

int workspaces_compare(const struct chunk_list *wanted, struct chunk_list *ret_different) {
    TRY(chunk_list_reserve(ret_different, wanted->count));
    /* Its hashes are overwritten only where they have been read. */
    struct chunk_list found = {wanted->addresses, ret_different->hashes, .count = wanted->count};
    TRY(workspaces_each(&found, hash, NULL));
    for (size_t i = 0; i < wanted->count; i++)
        if (!hash_equal(found.hashes[i], wanted->hashes[i]))
            chunk_list_add(ret_different, wanted->addresses[i], wanted->hashes[i]);
    return 0;
}

static int verify(struct workspace *workspace, struct chunk_list *chunks, void *snapshot) {
    return chunks_verify(workspace, snapshot, chunks);
}

int workspaces_verify(struct snapshot *snapshot, const struct chunk_list *chunks) {
    return workspaces_each(chunks, verify, snapshot);
}
