#include "shim/engine/replay.h"

#include "common/base/util.h"
#include "shim/engine/globals.h"
#include "shim/engine/graph_dry_run.h"
#include "shim/engine/load_regions.h"
#include "shim/engine/managed_and_arrays.h"
#include "shim/engine/ram_tier.h"
#include "shim/engine/workspaces.h"
#include "shim/objects/code/function.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/graphs/deferred.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/arena.h"
#include "shim/objects/memory/stream_pool.h"
#include "shim/objects/memory/vmm.h"

#define FOUNDATIONS                                                                                \
    (RECORD_BIT(ARENA) | RECORD_BIT(RESERVATION) | RECORD_BIT(CONTEXT) | RECORD_BIT(LIMIT))

/* Graphs need all the rest, and bring their nodes back themselves. */
#define PLAIN_OBJECTS                                                                              \
    ~(FOUNDATIONS | RECORD_BIT(REGION) | VMM_TYPES | GRAPH_TYPES | RECORD_BIT(FOREIGN))

int enter_context_of(struct object *object) {
    const struct object *context = object_context(object);
    return context && context->real ? DRIVER_CALL(cuCtxSetCurrent, context->real) : 0;
}

static int tear_down_contexts(void) {
    TRY(graphs_tear_down()); /* the driver cannot destroy one whose context is gone */
    int result = 0;
    FOR_EACH_OF(object, RECORD_POOL)
        if (!object->torn_down)
            result = pool_tear_down(object) < 0 ? -OUTCOME_FAILED : result;
    FOR_EACH_OF(object, RECORD_CONTEXT)
        if (context_is_active(object))
            result = context_tear_down(object) < 0 ? -OUTCOME_FAILED : result;
    return result;
}

/* Goes on after a failure, to free as much as it can. */
int tear_down_state(void) {
    if (process.engine == ENGINE_REPLAY)
        deferred_cancel();
    if (process.engine != ENGINE_MEMORY)
        workspaces_close();
    int result = imports_tear_down();
    /* A region that went would take the memory from under a mapping that stays. */
    TRY(vmm_tear_down());
    FOR_EACH_OF(object, RECORD_REGION)
        if (object_is_saved_as(object, RECORD_BIT(REGION)) && !object->torn_down)
            result = region_tear_down(object) < 0 ? -OUTCOME_FAILED : result;
    if (process.engine == ENGINE_MEMORY)
        managed_evict();
    return process.engine == ENGINE_REPLAY && tear_down_contexts() < 0 ? -OUTCOME_FAILED : result;
}

int replay_object(struct object *object, struct snapshot *snapshot) {
    const struct kind *kind = kinds[object->record.type];
    if (kind->replay || kind->replay_stored) {
        TRY(enter_context_of(object));
        int result = kind->replay ? kind->replay(object) : kind->replay_stored(object, snapshot);
        if (result < 0)
            return fail(-result, "cannot rebuild the %s: %s", record_type_name(object->record.type),
                        failure_text());
    }
    object->torn_down = false;
    return 0;
}

int replay_types(unsigned types, struct snapshot *snapshot) {
    FOR_EACH_WITH(object, types)
        if (object_is_saved_as(object, types) && object->torn_down)
            TRY(replay_object(object, snapshot));
    return 0;
}

static int replay_in_order(unsigned types, struct snapshot *snapshot) {
    FOR_EACH_OBJECT(object)
        if (object_is_saved_as(object, types) && object->torn_down)
            TRY(replay_object(object, snapshot));
    return 0;
}

int replay_mappings(void) {
    return replay_types(VMM_TYPES, NULL);
}

struct replay {
    struct task *task;
    struct snapshot *snapshot;
    struct region_load regions;
};

static int replay_objects(struct replay *replay) {
    if (process.engine != ENGINE_REPLAY)
        return 0;
    TRY(replay_in_order(PLAIN_OBJECTS, replay->snapshot));
    TRY(replay_types(RECORD_BIT(ALLOCATION), replay->snapshot));
    TRY(workspaces_enter_first());
    if (workspaces.count)
        kernels_warm_up();
    return aliases_rebuild();
}

static int replay_graphs(void) {
    if (process.engine != ENGINE_REPLAY)
        return 0;
    TRY(workspaces_enter_first());
    TRY(replay_types(RECORD_BIT(GRAPH), NULL));
    return deferred_start() ? 0 : replay_types(RECORD_BIT(GRAPH_EXEC), NULL);
}

static int replay_globals(struct replay *replay) {
    CLEANUP(globals_free) struct globals globals = {0};
    if (process.engine == ENGINE_REPLAY) {
        TRY(globals_list(&globals));
        TRY(globals_read(&globals));
        TRY(globals_load(replay->snapshot, &globals));
    }
    task_end_phase(replay->task, "objects");
    return 0;
}

static int replay_foundations(struct replay *replay) {
    if (process.engine == ENGINE_REPLAY)
        TRY(aliases_check());
    TRY(replay_in_order(FOUNDATIONS, replay->snapshot));
    TRY(workspaces_open());
    task_end_phase(replay->task, "context");
    return 0;
}

/* Listing the chunks takes no driver, so it hides behind the making of the contexts. */
static int prepare_part(void *argument, unsigned part) {
    struct replay *replay = argument;
    return part == 0 ? replay_foundations(replay) : region_load_list(&replay->regions);
}

int replay_finish(struct task *task) {
    TRY(exports_renew());
    ipc_set_exports(EXPORTS_TO_JOB, task->request.job);
    /* After a dump has failed, each wakes by itself, and may find that another has yet to begin. */
    uint64_t patience_ns = task_is_dump(task) ? CONTROL_SILENCE_MS * NS_PER_MS : 0;
    TRY(imports_renew(task->request.job, patience_ns, &task->progress.cancelled));
    return replay_graphs();
}

static int rebuild(struct replay *replay) {
    TRY(imports_tear_down()); /* what a failed teardown has left may no longer be the exporter's */
    TRY(run_parallel(2, prepare_part, replay));
    workspaces_share_cpus(replay->task->request.saving.job_bytes);
    TRY(region_load_start(&replay->regions));
    TRY(replay_objects(replay));
    task_end_phase(replay->task, "objects");
    /* Loading code beside this would wait for the GPU to fall idle, and hold up every launch. */
    TRY(region_load_finish(&replay->regions));
    TRY(replay_globals(replay));
    TRY(ram_tier_verify(replay->snapshot, &replay->regions.chunks, &replay->task->progress));
    return replay_finish(replay->task);
}

int replay_without_store(struct task *task) {
    struct replay replay = {.task = task};
    TRY(replay_foundations(&replay));
    TRY(replay_objects(&replay));
    return replay_globals(&replay);
}

int replay_state(struct task *task, struct snapshot *snapshot) {
    uint64_t region_bytes = regions_torn_down_bytes(-1);
    struct replay replay = {
        .task = task, .snapshot = snapshot, .regions = {.task = task, .snapshot = snapshot}};
    int result = rebuild(&replay);
    region_load_free(&replay.regions);
    task_end_phase(task, "verify");
    if (result == -OUTCOME_RETRY)
        return fail(
            OUTCOME_RETRY,
            "%s; it needs %s of GPU memory, and room for its context; free some, and try again",
            failure_text(), size_text(region_bytes).text);
    return result;
}
