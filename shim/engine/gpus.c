#include "shim/engine/gpus.h"

#include "common/base/util.h"

int gpu_enter(CUdevice device) {
    FOR_EACH_OBJECT(object)
        if (context_is_active(object) && object->record.context.device == (uint64_t)device)
            return enter_context_of(object);
    return fail(OUTCOME_REFUSED, "the program has memory on GPU %d, and no context to read it in",
                device);
}

int gpus_open(struct gpus *gpus) {
    FOR_EACH_OBJECT(object) {
        if (!context_is_active(object) || gpus->on[object->record.context.device].context)
            continue;
        TRY(enter_context_of(object));
        gpus->devices[gpus->count++] = (CUdevice)object->record.context.device;
        TRY(workspace_open(&gpus->on[object->record.context.device]));
    }
    FOR_EACH_OBJECT(object)
        if (object_is_saved_as(object, RECORD_BIT(REGION)) &&
            !gpus->on[object->record.memory.device].context)
            return gpu_enter((CUdevice)object->record.memory.device);
    return gpus->count ? gpu_enter(gpus->devices[0]) : 0;
}

void gpus_close(struct gpus *gpus) {
    while (gpus->count) {
        struct workspace *workspace = &gpus->on[gpus->devices[--gpus->count]];
        (void)driver.cuCtxSetCurrent(workspace->context);
        workspace_close(workspace);
    }
}

struct division {
    struct gpus *gpus;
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
    return &division->parts[region ? (CUdevice)(*region)->record.memory.device
                                   : division->gpus->devices[0]];
}

static int work_on(struct workspace *workspace, struct chunk_list *chunks, gpu_work *work,
                   void *context) {
    if (chunks->count == 0)
        return 0;
    TRY(DRIVER_CALL(cuCtxSetCurrent, workspace->context));
    return work(workspace, chunks, context);
}

static int work_on_part(void *argument, unsigned index) {
    struct division *division = argument;
    CUdevice device = division->gpus->devices[index];
    return work_on(&division->gpus->on[device], &division->parts[device], division->work,
                   division->context);
}

int gpus_each(struct gpus *gpus, const struct chunk_list *chunks, gpu_work *work, void *context) {
    if (gpus->count < 2) {
        struct chunk_list all = *chunks;
        return work_on(&gpus->on[gpus->devices[0]], &all, work, context);
    }
    CLEANUP(division_free)
    struct division division = {.gpus = gpus, .work = work, .context = context};
    size_t counts[DEVICES_MAX] = {0};
    TRY(objects_by_address(RECORD_BIT(REGION), &division.regions, &division.region_count));
    for (size_t i = 0; i < chunks->count; i++)
        counts[part_with(&division, chunks->addresses[i]) - division.parts]++;
    for (size_t device = 0; device < DEVICES_MAX; device++)
        TRY(chunk_list_reserve(&division.parts[device], counts[device]));
    for (size_t i = 0; i < chunks->count; i++)
        chunk_list_add(part_with(&division, chunks->addresses[i]), chunks->addresses[i],
                       chunks->hashes[i]);

    TRY(run_parallel((unsigned)gpus->count, work_on_part, &division));
    for (size_t i = chunks->count; i-- > 0;) {
        struct chunk_list *part = part_with(&division, chunks->addresses[i]);
        chunks->hashes[i] = part->hashes[--part->count];
    }
    return 0;
}

struct loading {
    struct snapshot *snapshot;
    struct progress *progress;
};

static int load(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    struct loading *loading = context;
    return chunks_load(workspace, loading->snapshot, chunks, loading->progress);
}

int gpus_load(struct gpus *gpus, struct snapshot *snapshot, const struct chunk_list *chunks,
              struct progress *progress) {
    return gpus_each(gpus, chunks, load, &(struct loading){snapshot, progress});
}

static int hash(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    (void)context;
    return workspace_hash(workspace, chunks->addresses, chunks->count, NULL, chunks->hashes);
}

int gpus_compare(struct gpus *gpus, const struct chunk_list *wanted,
                 struct chunk_list *ret_different) {
    TRY(chunk_list_reserve(ret_different, wanted->count));
    /* Its hashes are overwritten only where they have been read. */
    struct chunk_list found = {wanted->addresses, ret_different->hashes, wanted->count};
    TRY(gpus_each(gpus, &found, hash, NULL));
    for (size_t i = 0; i < wanted->count; i++)
        if (!hash_equal(found.hashes[i], wanted->hashes[i]))
            chunk_list_add(ret_different, wanted->addresses[i], wanted->hashes[i]);
    return 0;
}

static int verify(struct workspace *workspace, struct chunk_list *chunks, void *snapshot) {
    return chunks_verify(workspace, snapshot, chunks);
}

int gpus_verify(struct gpus *gpus, struct snapshot *snapshot, const struct chunk_list *chunks) {
    return gpus_each(gpus, chunks, verify, snapshot);
}
