/* Counts what the program has, and finds what stands in the way of saving it. */
#include "common/base/util.h"
#include "shim/engine/steps.h"
#include "shim/objects/code/images.h"
#include "shim/objects/context/context.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/vmm.h"

struct census {
    struct survey *survey;
    pthread_mutex_t lock; /* for the reasons, while images are read */
    struct image **images;
    size_t image_count, image_capacity, unparsed_count;
    atomic_size_t next_image;
};

static void count_device(struct census *census, uint64_t device) {
    census->survey->devices |= 1ULL << device % DEVICES_MAX;
    if (device >= DEVICES_MAX)
        reasons_add(&census->survey->reasons, BARS_ALL, "the use of over %d GPUs", DEVICES_MAX);
}

/* The driver's checkpoint is not known to carry a context or registered memory that is unusual. */
static enum bars bars_of_problem(enum record_type type) {
    bool is_code = type != RECORD_CONTEXT && type != RECORD_REGISTERED;
    return is_code ? BARS_REPLAY : BARS_ENDING;
}

static void count_object(struct object *object, void *argument) {
    struct census *census = argument;
    struct survey *survey = census->survey;
    const struct record *record = &object->record;
    survey->objects[record->type] += !object->left_alone;
    if (record->type == RECORD_REGION)
        count_device(census, record->memory.device);
    if (object_is_saved_as(object, CONTENT_TYPES))
        survey->device_bytes += __atomic_load_n(&record->memory.size, __ATOMIC_RELAXED);
    if (record->type == RECORD_PINNED || record->type == RECORD_REGISTERED)
        survey->pinned_bytes += record->memory.size;
    if (record->type == RECORD_CONTEXT && context_is_held(object))
        count_device(census, record->context.device);
    if (object->problem)
        reasons_add(&survey->reasons, bars_of_problem(record->type), "%s", object->problem);

    /* A library that nothing has been looked up in has never run, so it has no state. */
    if (!object->used || !object->image)
        return;
    census->unparsed_count += !image_is_parsed(object->image);
    if (array_reserve(&census->images, &census->image_capacity, census->image_count + 1,
                      sizeof *census->images) == 0)
        census->images[census->image_count++] = image_retain(object->image);
    else
        reasons_add(&survey->reasons, BARS_ALL, "%s", failure_text());
}

static void judge_image(struct census *census, struct image *image) {
    const struct image_symbols *symbols = NULL;
    int result = image_symbols(image, census->survey->capability, &symbols);

    LOCK_SCOPE(&census->lock);
    struct reasons *reasons = &census->survey->reasons;
    if (result < 0) {
        reasons_add(reasons, BARS_SAVING, "a module whose globals cannot be found (%s)",
                    failure_text());
        return;
    }
    const char *kernel = symbols->kernel_count ? symbols->kernels[0] : "no kernel";
    if (symbols->has_managed)
        reasons_add(reasons, BARS_ALL_BUT_MEMORY, "a managed variable (in the module of %.200s)",
                    kernel);
    if (symbols->uses_heap)
        reasons_add(reasons, BARS_SAVING,
                    "device malloc or device-side launches (in the module of %.200s)", kernel);
    census->survey->uses_nccl |= symbols->is_nccl;
    if (symbols->is_nccl)
        reasons_add(reasons, BARS_DRIVER, "NCCL, whose kernels fail after the driver's checkpoint");
    if (symbols->takes_function_address)
        reasons_add(reasons, BARS_REPLAY,
                    "the address of a device function, which would move (in the module of %.200s)",
                    kernel);
}

static int judge_images(void *argument, unsigned worker) {
    (void)worker;
    struct census *census = argument;
    for (size_t i; (i = census->next_image++) < census->image_count;) {
        judge_image(census, census->images[i]);
        image_release(census->images[i]);
    }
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

static int judge_devices(struct survey *survey) {
    survey->device = survey->devices ? __builtin_ctzll(survey->devices) : 0;
    TRY(capability_of(survey->device, &survey->capability));
    for (CUdevice device = survey->device + 1; device < DEVICES_MAX; device++) {
        unsigned capability = 0;
        if (!(survey->devices >> device & 1))
            continue;
        TRY(capability_of(device, &capability));
        if (capability != survey->capability)
            reasons_add(&survey->reasons, BARS_SAVING, "GPUs of different compute capabilities");
    }
    return 0;
}

int survey_take(struct survey *ret_survey) {
    *ret_survey = (struct survey){0};
    struct census census = {.survey = ret_survey, .lock = PTHREAD_MUTEX_INITIALIZER};
    obstacles_describe(&ret_survey->reasons);
    devices_describe(ret_survey);
    ties_describe(&ret_survey->reasons);
    if (!driver.cuCtxRecordEvent || !driver.cuFuncGetParamInfo || !driver.cuKernelGetParamInfo)
        reasons_add(&ret_survey->reasons, BARS_ALL, "a driver older than CUDA 12.5");
    objects_visit(count_object, &census);

    const size_t images_per_worker = 4;
    unsigned workers = (unsigned)MIN(census.unparsed_count / images_per_worker + 1, 8);
    int result = judge_devices(ret_survey);
    if (result == 0)
        result = run_parallel(workers, judge_images, &census);
    for (size_t i = census.next_image; i < census.image_count; i++)
        image_release(census.images[i]);
    free(census.images);
    hosts_describe(ret_survey);
    return result;
}

int survey_allows_snapshot(const struct reasons *reasons) {
    const char *lines = reasons->against[MEANS_SNAPSHOT];
    return *lines ? reasons_refuse(lines, "go on, because a snapshot cannot hold") : 0;
}
