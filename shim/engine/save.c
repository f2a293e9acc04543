/* Takes a snapshot of a stopped program. Every refusal comes before the first byte is written. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/engine/contents.h"
#include "shim/engine/outliers.h"
#include "shim/objects/context.h"
#include "shim/objects/global.h"
#include "shim/objects/images.h"
#include "shim/objects/module.h"
#include "shim/objects/vmm.h"
#include "shim/sharing/ties.h"

#define HOST_WORKERS_MAX 8

/* A library's kernels run in whichever context is current, unseen, so look in each. */
static int discover_in_context(struct object *context, unsigned capability) {
    TRY(enter_context_of(context));
    FOR_EACH_OBJECT(object) {
        if (!object->used || !object->image || (object->owner && object->owner != context))
            continue;
        const struct image_symbols *symbols = NULL;
        TRY(image_symbols(object->image, capability, &symbols));
        struct object *module = object;
        if (symbols->global_count && object->record.type == RECORD_LIBRARY)
            TRY(driver_check(library_module(object, &module), "cuLibraryGetModule"));
        TRY(globals_discover(module, symbols));
    }
    return 0;
}

/* A partial snapshot holds only the memory that we back. The driver keeps the rest. */
static bool is_logged(const struct object *object, bool partial) {
    const unsigned memory = RECORD_BIT(ARENA) | RECORD_BIT(REGION) | RECORD_BIT(ALLOCATION) |
                            VMM_TYPES | RECORD_BIT(RESERVATION) | RECORD_BIT(POOL);
    if (object->record.type == RECORD_CONTEXT)
        return context_is_active(object);
    return object_is_saved_as(object, partial ? memory : ~RECORD_BIT(FOREIGN));
}

static int update_records(unsigned capability, bool partial) {
    FOR_EACH_OBJECT(object)
        if (!partial && context_is_active(object))
            TRY(discover_in_context(object, capability));
    FOR_EACH_OBJECT(object) {
        if (kinds[object->record.type]->capture && is_logged(object, partial)) {
            TRY(enter_context_of(object));
            TRY(kinds[object->record.type]->capture(object));
        }
    }
    return 0;
}

static void watch_free(struct watch *watch) {
    free((void *)watch->ranges);
}

static int hash_and_watch(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    struct watch *shared = context, own = {shared->ranges, shared->count, 0};
    TRY(workspace_hash(workspace, chunks->addresses, chunks->count, &own, chunks->hashes));
    if (own.sighting)
        __atomic_store_n(&shared->sighting, own.sighting, __ATOMIC_RELAXED);
    return 0;
}

static int save_device_memory(struct task *task, struct reasons *reasons) {
    CLEANUP(gpus_close) struct gpus gpus = {0};
    CLEANUP(globals_free) struct globals globals = {0};
    CLEANUP(watch_free) struct watch watch = {0};
    TRY(gpus_open(&gpus));
    if (!task->report.info.partial)
        TRY(globals_list(&globals));
    TRY(globals_read(&gpus, &globals));
    TRY(stale_watch(&globals, &watch));
    TRY(regions_list_chunks(&gpus, &task->saved));
    task_end_phase(task, "inspect");

    TRY(gpus_each(&gpus, &task->saved, hash_and_watch, &watch));
    task_end_phase(task, "hash");

    TRY(stale_report(&globals, &watch, reasons));
    TRY(engine_plan(task, reasons));
    TRY(regions_save(task, &gpus, &task->saved));
    return globals_save(task->writer, &globals);
}

#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#else
#define AnnotateIgnoreReadsBegin(file, line)
#define AnnotateIgnoreReadsEnd(file, line)
#endif

/* The program's threads may be writing to it. The store hashes its own copy, so that is safe. */
static int save_pinned(struct store_writer *writer, struct record *block) {
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    int result =
        store_writer_add_bytes(writer, (void *)block->handle, block->memory.size, &block->content);
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    return result;
}

struct host_work {
    struct store_writer *writer;
    struct object *_Atomic next;
};

static int save_host_bytes(void *argument, unsigned worker) {
    (void)worker;
    struct host_work *work = argument;
    for (struct object *object = work->next; object;) {
        if (!atomic_compare_exchange_weak(&work->next, &object, object->in_log.next))
            continue;
        struct record *record = &object->record;
        if (object->image)
            TRY(image_store(object->image, work->writer, &record->content));
        else if (record->type == RECORD_PINNED)
            TRY(save_pinned(work->writer, record));
        object = work->next;
    }
    return 0;
}

static int save_log(struct store_writer *writer, const struct outliers *outliers,
                    struct snapshot_info *info) {
    struct log_writer log = {0};
    uint64_t count = 0;
    int result = 0;
    for (struct object *object = all_objects; object && result == 0; object = object->in_log.next) {
        if (!is_logged(object, info->partial))
            continue;
        struct record record = object->record;
        record.owner = object->owner ? object->owner->number : 0;
        record.source = object->source ? object->source->number : 0;
        object->number = ++count;
        result = log_append(&log, &record);
    }
    for (size_t i = 0; i < outliers->count && result == 0; i++)
        result = log_append(&log, &outliers->items[i].record);
    if (result == 0)
        result = store_writer_add_bytes(writer, log.bytes, log.size, &info->log);
    free(log.bytes);
    return result;
}

static void read_command(char *text, size_t size) {
    AUTO_CLOSE int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, text, size - 1);
    for (ssize_t i = 0; i + 1 < length; i++)
        if (!text[i])
            text[i] = ' ';
}

/* The card's use includes other processes', so it only bounds what this one's context takes. */
static int measure_memory(CUdevice device, struct gpu_share *ret_share) {
    size_t free_bytes = 0, total = 0;
    ret_share->device = device;
    TRY(DRIVER_CALL(cuDeviceGetUuid_v2, (CUuuid *)&ret_share->gpu, device));
    FOR_EACH_OBJECT(object)
        if (object_is_saved_as(object, RECORD_BIT(REGION)) &&
            object->record.memory.device == (uint64_t)device)
            ret_share->region_bytes += object->record.memory.size;
    if (gpu_enter(device) == 0)
        TRY(DRIVER_CALL(cuMemGetInfo_v2, &free_bytes, &total));
    uint64_t used = total - free_bytes;
    ret_share->other_bytes = used - MIN(used, ret_share->region_bytes);
    return 0;
}

static int describe(struct task *task, const struct survey *survey) {
    struct snapshot_info *info = &task->report.info;
    int version = 0;
    TRY(DRIVER_CALL(cuDriverGetVersion, &version));
    TRY(DRIVER_CALL(cuDeviceGetName, info->device_name, sizeof info->device_name - 1,
                    survey->device));
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        if (device == survey->device || survey->devices >> device & 1)
            TRY(measure_memory(device, &task->footprint.shares[task->footprint.count++]));
    driver_release(info->driver_release);
    info->capability = survey->capability;
    info->needed_bytes = footprint_bytes(&task->footprint);
    info->kind = SNAPSHOT_GPU;
    info->for_dump = task->request.operation == OPERATION_DUMP;
    COPY_TEXT(info->engine, task->report.engine);
    info->for_suspend = task->request.operation == OPERATION_SUSPEND;
    info->pid = (uint32_t)getpid();
    info->driver_version = (uint32_t)version;
    info->device_bytes = survey->device_bytes;
    read_command(info->command, sizeof info->command);
    COPY_TEXT(info->reasons, survey->reasons.against[MEANS_REPLAY]);
    return 0;
}

int save_state(struct task *task, const struct chunk_list *previous) {
    struct snapshot_info *info = &task->report.info;
    struct survey survey;
    TRY(survey_take(&survey));
    TRY(engine_plan(task, &survey.reasons));
    bool is_snapshot = task->request.operation == OPERATION_SNAPSHOT;
    info->partial = survey.reasons.against[MEANS_SNAPSHOT][0] || (!is_snapshot && outliers_exist());
    CLEANUP(outliers_free) struct outliers outliers = {0};
    if (is_snapshot)
        TRY(outliers_list(&outliers));
    TRY(offers_check(task->request.job));
    TRY(loans_check(task->request.job));
    TRY(update_records(survey.capability, info->partial));
    bool replays = !is_snapshot && process.engine == ENGINE_REPLAY;
    if (replays && survey.objects[RECORD_GRAPH] + survey.objects[RECORD_GRAPH_EXEC]) {
        TRY(graphs_rehearse(&survey.reasons));
        task_end_phase(task, "graphs");
    }

    TRY(save_device_memory(task, &survey.reasons));
    TRY(regions_count_changes(&task->saved, previous, &info->changed_bytes));
    if (!info->partial)
        TRY(run_parallel(MIN(cpu_count(), HOST_WORKERS_MAX), save_host_bytes,
                         &(struct host_work){task->writer, all_objects}));
    TRY(outliers_save(task->writer, &outliers));
    TRY(save_log(task->writer, &outliers, info));
    if (ties_have_loans())
        reasons_add(&survey.reasons, BARS_REPLAY,
                    "memory or events that it opened from another process");
    TRY(describe(task, &survey));
    task_end_phase(task, "log");
    return 0;
}
