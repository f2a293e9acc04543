#include "shim/engine/preflight.h"

#include "common/base/util.h"
#include "shim/engine/dma_devices.h"
#include "shim/engine/multi_host.h"
#include "shim/objects/code/images.h"
#include "shim/objects/context/context.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/vmm.h"

struct survey {
    struct preflight *preflight;
    pthread_mutex_t lock; /* for the reasons, while images are read */
    struct image **images;
    size_t image_count, image_capacity, unparsed_count;
};

static void count_device(struct survey *survey, uint64_t device) {
    survey->preflight->devices |= 1ULL << device % DEVICES_MAX;
    if (device >= DEVICES_MAX)
        reasons_add(&survey->preflight->reasons, BLOCKS_ALL, "the use of over %d GPUs",
                    DEVICES_MAX);
}

/* The driver's checkpoint is not known to carry a context or registered memory that is unusual. */
static enum blocked blocked_by_problem(enum record_type type) {
    bool is_code = type != RECORD_CONTEXT && type != RECORD_REGISTERED;
    return is_code ? BLOCKS_REPLAY : BLOCKS_ENDING;
}

static void count_object(struct object *object, void *argument) {
    struct survey *survey = argument;
    struct preflight *preflight = survey->preflight;
    const struct record *record = &object->record;
    preflight->objects[record->type] += !object->left_alone;
    if (record->type == RECORD_REGION)
        count_device(survey, record->memory.device);
    if (object_is_saved_as(object, CONTENT_TYPES))
        preflight->device_bytes += __atomic_load_n(&record->memory.size, __ATOMIC_RELAXED);
    if (record->type == RECORD_PINNED || record->type == RECORD_REGISTERED)
        preflight->pinned_bytes += record->memory.size;
    if (record->type == RECORD_CONTEXT && context_is_held(object))
        count_device(survey, record->context.device);
    if (object->problem)
        reasons_add(&preflight->reasons, blocked_by_problem(record->type), "%s", object->problem);

    /* A library that nothing has been looked up in has never run, so it has no state. */
    if (!object->used || !object->image)
        return;
    survey->unparsed_count += !image_is_parsed(object->image);
    if (array_reserve(&survey->images, &survey->image_capacity, survey->image_count + 1,
                      sizeof *survey->images) == 0)
        survey->images[survey->image_count++] = image_retain(object->image);
    else
        reasons_add(&preflight->reasons, BLOCKS_ALL, "%s", failure_text());
}

static int judge_image(void *context, size_t index) {
    struct survey *survey = context;
    const struct image_symbols *symbols = NULL;
    int result = image_symbols(survey->images[index], survey->preflight->capability, &symbols);

    LOCK_SCOPE(&survey->lock);
    struct reasons *reasons = &survey->preflight->reasons;
    if (result < 0) {
        reasons_add(reasons, BLOCKS_SAVING, "a module whose globals cannot be found (%s)",
                    failure_text());
        return 0;
    }
    const char *kernel = symbols->kernel_count ? symbols->kernels[0] : "no kernel";
    if (symbols->has_managed)
        reasons_add(reasons, BLOCKS_ALL_BUT_MEMORY, "a managed variable (in the module of %.200s)",
                    kernel);
    if (symbols->uses_heap)
        reasons_add(reasons, BLOCKS_SAVING,
                    "device malloc or device-side launches (in the module of %.200s)", kernel);
    survey->preflight->uses_nccl |= symbols->is_nccl;
    if (symbols->is_nccl)
        reasons_add(reasons, BLOCKS_DRIVER,
                    "NCCL, whose kernels fail after the driver's checkpoint");
    if (symbols->takes_function_address)
        reasons_add(reasons, BLOCKS_REPLAY,
                    "the address of a device function, which would move (in the module of %.200s)",
                    kernel);
    return 0;
}

/* It is asked once, because no call answers while the driver is checkpointed. */
static int capability_of(CUdevice device, unsigned *ret_capability) {
    static atomic_uint known[DEVICES_MAX];
    *ret_capability = known[device % DEVICES_MAX];
    if (!*ret_capability)
        TRY(driver_capability(device, ret_capability));
    known[device % DEVICES_MAX] = *ret_capability;
    return 0;
}

static int judge_devices(struct preflight *preflight) {
    preflight->device = preflight->devices ? __builtin_ctzll(preflight->devices) : 0;
    TRY(capability_of(preflight->device, &preflight->capability));
    for (CUdevice device = preflight->device + 1; device < DEVICES_MAX; device++) {
        unsigned capability = 0;
        if (!(preflight->devices >> device & 1))
            continue;
        TRY(capability_of(device, &capability));
        if (capability != preflight->capability)
            reasons_add(&preflight->reasons, BLOCKS_SAVING,
                        "GPUs of different compute capabilities");
    }
    return 0;
}

int preflight_run(struct preflight *ret_preflight) {
    *ret_preflight = (struct preflight){0};
    struct survey survey = {.preflight = ret_preflight, .lock = PTHREAD_MUTEX_INITIALIZER};
    blockers_describe(&ret_preflight->reasons);
    dma_devices_describe(ret_preflight);
    ipc_describe(&ret_preflight->reasons);
    if (!driver.cuCtxRecordEvent || !driver.cuFuncGetParamInfo || !driver.cuKernelGetParamInfo)
        reasons_add(&ret_preflight->reasons, BLOCKS_ALL, "a driver older than CUDA 12.5");
    objects_visit(count_object, &survey);

    const size_t images_per_worker = 4;
    unsigned workers = (unsigned)MIN(survey.unparsed_count / images_per_worker + 1, 8);
    int result = judge_devices(ret_preflight);
    if (result == 0)
        result = run_each(survey.image_count, workers, judge_image, &survey);
    for (size_t i = 0; i < survey.image_count; i++)
        image_release(survey.images[i]);
    free(survey.images);
    multi_host_describe(ret_preflight);
    return result;
}

int preflight_allows_snapshot(const struct reasons *reasons) {
    const char *lines = reasons->against[FEATURE_SNAPSHOT];
    return *lines ? reasons_refuse(lines, "go on, because a snapshot cannot hold") : 0;
}
