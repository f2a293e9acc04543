#include "shim/engine/save.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/engine/engines.h"
#include "shim/engine/globals.h"
#include "shim/engine/graph_dry_run.h"
#include "shim/engine/hash_device_memory.h"
#include "shim/engine/pending_snapshot.h"
#include "shim/engine/pointer_scan.h"
#include "shim/engine/preflight.h"
#include "shim/engine/ram_tier.h"
#include "shim/engine/replay.h"
#include "shim/engine/save_device_memory.h"
#include "shim/engine/workspaces.h"
#include "shim/objects/code/global.h"
#include "shim/objects/code/images.h"
#include "shim/objects/code/module.h"
#include "shim/objects/context/context.h"
#include "shim/objects/ipc/ipc.h"

/* A library's kernels run in whichever context is current, unseen, so look in each. */
static int discover_in_context(struct object *context, unsigned capability) {
    TRY(enter_context_of(context));
    FOR_EACH_WITH(object, RECORD_BIT(MODULE) | RECORD_BIT(LIBRARY)) {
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

static int update_records(unsigned capability, bool partial) {
    FOR_EACH_OF(object, RECORD_CONTEXT)
        if (!partial && context_is_active(object))
            TRY(discover_in_context(object, capability));
    for (enum record_type type = 0; type < RECORD_TYPE_END; type++) {
        if (!kinds[type]->freeze)
            continue;
        FOR_EACH_OF(object, type) {
            if (freeze_logs(object, partial)) {
                TRY(enter_context_of(object));
                TRY(kinds[type]->freeze(object));
            }
        }
    }
    return 0;
}

static void watch_free(struct watch *watch) {
    free((void *)watch->ranges);
}

struct inspection {
    struct task *task;
    struct watch *watch;
    struct reasons *reasons;
    const struct managed_and_arrays *blocks;
};

static int inspect_part(void *argument, unsigned part) {
    const struct inspection *work = argument;
    struct task *task = work->task;
    if (part == 0)
        return regions_hash(work->watch, &task->saved);
    TRY(freeze_objects(task->pending, task, work->blocks));
    pointer_scan_host(&task->pending->globals, work->watch, work->reasons);
    return 0;
}

/* Hashes device memory while the host's side is copied, and makes the checks that depend on what
 * they hold. */
static int inspect_memory(struct task *task, const struct managed_and_arrays *blocks,
                          struct reasons *reasons) {
    struct globals *globals = &task->pending->globals;
    CLEANUP(watch_free) struct watch watch = {0};
    TRY(workspaces_open());
    if (!task->report.info.partial)
        TRY(globals_list(globals));
    TRY(globals_read(globals));
    TRY(pointer_scan_prepare(globals, &watch));
    TRY(regions_trim());
    task_end_phase(task, "inspect");

    TRY(run_parallel(2, inspect_part, &(struct inspection){task, &watch, reasons, blocks}));
    task_end_phase(task, "hash");

    TRY(pointer_scan_report(globals, &watch, reasons));
    return engine_plan(task, reasons);
}

/* Read once: it names the series of its suspends, and some programs show their progress in it. */
static const char *own_command(void) {
    static char text[sizeof((struct snapshot_info *)NULL)->command];
    if (*text)
        return text;
    AUTO_CLOSE int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, text, sizeof text - 1);
    for (ssize_t i = 0; i + 1 < length; i++)
        if (!text[i])
            text[i] = ' ';
    return text;
}

/* The card's use includes other processes', so it only bounds what this one's context takes. */
static int measure_memory(CUdevice device, struct gpu_share *ret_share) {
    size_t free_bytes = 0, total = 0;
    ret_share->device = device;
    TRY(DRIVER_CALL(cuDeviceGetUuid_v2, (CUuuid *)&ret_share->gpu, device));
    FOR_EACH_OF(object, RECORD_REGION)
        if (object_is_saved_as(object, RECORD_BIT(REGION)) &&
            object->record.memory.device == (uint64_t)device)
            ret_share->region_bytes += object->record.memory.size;
    if (workspaces_enter(device) == 0)
        TRY(DRIVER_CALL(cuMemGetInfo_v2, &free_bytes, &total));
    uint64_t used = total - free_bytes;
    ret_share->other_bytes = used - MIN(used, ret_share->region_bytes);
    return 0;
}

static int describe(struct task *task, const struct preflight *preflight) {
    struct snapshot_info *info = &task->report.info;
    int version = 0;
    TRY(DRIVER_CALL(cuDriverGetVersion, &version));
    TRY(DRIVER_CALL(cuDeviceGetName, info->device_name, sizeof info->device_name - 1,
                    preflight->device));
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        if (device == preflight->device || preflight->devices >> device & 1)
            TRY(measure_memory(device, &task->footprint.shares[task->footprint.count++]));
    driver_release(info->driver_release);
    info->capability = preflight->capability;
    info->needed_bytes = footprint_bytes(&task->footprint);
    info->kind = SNAPSHOT_GPU;
    info->for_dump = task->request.operation == OPERATION_DUMP;
    COPY_TEXT(info->engine, task->report.engine);
    info->for_suspend = task->request.operation == OPERATION_SUSPEND;
    info->pid = (uint32_t)getpid();
    info->driver_version = (uint32_t)version;
    info->device_bytes = preflight->device_bytes;
    COPY_TEXT(info->command, own_command());
    COPY_TEXT(info->reasons, preflight->reasons.against[FEATURE_REPLAY]);
    return 0;
}

static void fill_tier(struct task *task) {
    ram_tier_keep(&task->saved, ram_tier_limit(task), &task->progress);
    if (ram_tier_bytes())
        task_end_phase(task, "ram");
}

int save_state(struct task *task) {
    struct snapshot_info *info = &task->report.info;
    struct preflight preflight;
    struct pending_snapshot *pending = task->pending = calloc(1, sizeof *pending);
    if (!pending)
        return fail_memory();
    TRY(preflight_run(&preflight));
    TRY(engine_plan(task, &preflight.reasons));
    bool is_snapshot = task->request.operation == OPERATION_SNAPSHOT;
    info->partial = preflight.reasons.against[FEATURE_SNAPSHOT][0] ||
                    (!is_snapshot && managed_or_arrays_exist());
    CLEANUP(managed_and_arrays_free) struct managed_and_arrays blocks = {0};
    if (is_snapshot)
        TRY(managed_and_arrays_list(&blocks));
    TRY(exports_check(task->request.job));
    TRY(imports_check(task->request.job));
    TRY(update_records(preflight.capability, info->partial));
    bool replays = !is_snapshot && process.engine == ENGINE_REPLAY;
    if (replays && preflight.objects[RECORD_GRAPH] + preflight.objects[RECORD_GRAPH_EXEC]) {
        TRY(graphs_try_rebuild(&preflight.reasons));
        task_end_phase(task, "graphs");
    }

    TRY(managed_and_arrays_save(task->writer, &blocks));
    TRY(inspect_memory(task, &blocks, &preflight.reasons));
    if (ipc_has_imports())
        reasons_add(&preflight.reasons, BLOCKS_REPLAY,
                    "memory or events that it opened from another process");
    TRY(describe(task, &preflight));
    TRY(regions_save(task));
    if (is_snapshot)
        return 0;

    TRY(pending_snapshot_write(pending, task));
    pending_snapshot_hand_back(pending, info->partial);
    save_end(task);
    fill_tier(task);
    return 0;
}

int save_rest(struct task *task) {
    int result = task->pending ? pending_snapshot_write(task->pending, task) : 0;
    KEEPING_FAILURE(save_end(task));
    return result;
}

void save_end(struct task *task) {
    if (task->pending)
        pending_snapshot_free(task->pending);
    free(TAKE(task->pending));
}
