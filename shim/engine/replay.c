#include "shim/engine/replay.h"

#include "common/base/util.h"
#include "shim/arbiter/eviction.h"
#include "shim/core/settings.h"
#include "shim/engine/globals.h"
#include "shim/engine/graph_dry_run.h"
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

#define HEADROOM_MAX GIB
#define HEADROOM_DIVISOR 32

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

static int replay_object(struct object *object, struct snapshot *snapshot) {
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

/* For types of which none depends on a later one, or on a later object of its own. */
static int replay_types(unsigned types, struct snapshot *snapshot) {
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

static uint64_t torn_down_bytes(CUdevice device) {
    uint64_t bytes = 0;
    FOR_EACH_OF(object, RECORD_REGION)
        if (object_is_saved_as(object, RECORD_BIT(REGION)) && object->torn_down &&
            (device < 0 || object->record.memory.device == (uint64_t)device))
            bytes += object->record.memory.size;
    return bytes;
}

/* Asking first keeps a resume that cannot succeed from starving the card's other users. */
static int check_room(CUdevice device, bool with_headroom) {
    size_t free_bytes = 0, total = 0;
    TRY(workspaces_enter(device));
    TRY(DRIVER_CALL(cuMemGetInfo_v2, &free_bytes, &total));
    uint64_t headroom = with_headroom ? MIN(HEADROOM_MAX, total / HEADROOM_DIVISOR) : 0;
    return torn_down_bytes(device) + headroom <= free_bytes
               ? 0
               : fail(OUTCOME_RETRY, "only %s is free", size_text(free_bytes).text);
}

/* Has its pool work on making room, and returns whether the prospect has become that good. */
static bool await_room(struct task *task, enum eviction_result wanted) {
    uint64_t start_ns = monotonic_ns();
    enum eviction_result prospect = EVICTION_NONE;
    while (!task->progress.cancelled && !process_summary().is_exiting &&
           monotonic_ns() < task->deadline_ns && (prospect = evict_for_memory()) != EVICTION_NONE &&
           prospect < wanted)
        continue;
    task->eviction_wait_ns += monotonic_ns() - start_ns;
    if (prospect != EVICTION_NONE)
        task_end_phase(task, "room");
    return prospect >= wanted;
}

/* A resume that only just fits would run out while it loads its code, and start over, or leave the
 * next one no room for a context. Others may free memory without leaving, and looking is cheap. */
static int make_room(struct task *task, CUdevice device) {
    int result = check_room(device, true);
    while (result == -OUTCOME_RETRY && await_room(task, EVICTION_LATER))
        result = check_room(device, true);
    return result == -OUTCOME_RETRY ? check_room(device, false) : result;
}

bool replay_await_departure(struct task *task) {
    eviction_publish(MEMBER_AWAY, 0, 0);
    bool has_come = await_room(task, EVICTION_NOW);
    if (has_come)
        say(LEVEL_INFO, "the resume starts over, now that there is more room: %s", failure_text());
    else
        eviction_leave_queue();
    return has_come;
}

struct replay {
    struct task *task;
    struct snapshot *snapshot;
    struct chunk_list chunks;

    /* Mapping waits until the driver has scrubbed what was freed last, which for an empty cache
     * takes as long as loading the rest. So regions that are mostly zeros are mapped beside that.
     */
    struct object **dense;
    size_t dense_count;
    struct chunk_list in_dense, in_sparse;
};

static int enter_first(void) {
    return workspaces.count ? workspaces_enter(workspaces.devices[0]) : 0;
}

static int list_chunks(struct replay *replay) {
    size_t count = 0;
    const struct chunk_list *all = &replay->chunks;
    TRY(objects_by_address(RECORD_BIT(REGION), &replay->dense, &count));
    TRY(chunks_list(replay->snapshot, (void *)replay->dense, count, 0, true, &replay->chunks));
    TRY(chunk_list_reserve(&replay->in_dense, all->count));
    TRY(chunk_list_reserve(&replay->in_sparse, all->count));
    for (size_t i = 0, next = 0, end = 0; i < count; i++) {
        const struct record *region = &replay->dense[i]->record;
        while (end < all->count && all->addresses[end] < region->handle + region->memory.size)
            end++;
        bool is_dense = (end - next) * CHUNK_SIZE >= region->content.size / 2;
        if (is_dense)
            replay->dense[replay->dense_count++] = replay->dense[i];
        for (; next < end; next++)
            chunk_list_add(is_dense ? &replay->in_dense : &replay->in_sparse, all->addresses[next],
                           all->hashes[next]);
    }
    return 0;
}

static int map_dense(struct replay *replay) {
    for (size_t i = 0; i < workspaces.count; i++)
        TRY(make_room(replay->task, workspaces.devices[i]));
    for (size_t i = 0; i < replay->dense_count; i++)
        if (replay->dense[i]->torn_down)
            TRY(replay_object(replay->dense[i], NULL));
    eviction_publish(MEMBER_ARRIVING, 0, 0); /* so that a member that now runs out waits */
    task_end_phase(replay->task, "map");
    return 0;
}

static int map_sparse(void) {
    TRY(enter_first());
    TRY(replay_types(RECORD_BIT(REGION), NULL));
    eviction_leave_queue();
    return replay_mappings();
}

static int load(struct replay *replay, const struct chunk_list *chunks) {
    return ram_tier_load(replay->snapshot, chunks, &replay->task->progress);
}

/* Clearing takes no staging memory, so it can share the workspaces. */
static int load_part(void *argument, unsigned part) {
    struct replay *replay = argument;
    if (part == 1)
        return load(replay, &replay->in_dense);
    TRY(map_sparse());
    return load(replay, &(struct chunk_list){.zero_runs = replay->chunks.zero_runs,
                                             .run_count = replay->chunks.run_count});
}

static int load_regions(struct replay *replay) {
    snapshot_set_reading(replay->snapshot, settings()->reading);
    TRY(run_parallel(2, load_part, replay));
    TRY(load(replay, &replay->in_sparse));
    task_end_phase(replay->task, "transfer");
    return 0;
}

static int replay_objects(struct replay *replay) {
    if (process.engine != ENGINE_REPLAY)
        return 0;
    TRY(replay_in_order(PLAIN_OBJECTS, replay->snapshot));
    TRY(replay_types(RECORD_BIT(ALLOCATION), replay->snapshot));
    TRY(enter_first());
    if (workspaces.count)
        kernels_warm_up();
    return aliases_rebuild();
}

static int replay_graphs(void) {
    if (process.engine != ENGINE_REPLAY)
        return 0;
    TRY(enter_first());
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
    return part == 0 ? replay_foundations(argument) : list_chunks(argument);
}

int replay_finish(struct task *task) {
    TRY(exports_renew());
    ipc_set_exports(EXPORTS_TO_JOB, task->request.job);
    TRY(imports_renew(task->request.job, &task->progress.cancelled));
    return replay_graphs();
}

static int rebuild(struct replay *replay) {
    TRY(imports_tear_down()); /* what a failed teardown has left may no longer be the exporter's */
    TRY(run_parallel(2, prepare_part, replay));
    TRY(map_dense(replay));
    TRY(replay_objects(replay));
    task_end_phase(replay->task, "objects");
    /* Loading code beside this would wait for the GPU to fall idle, and hold up every launch. */
    TRY(load_regions(replay));
    TRY(replay_globals(replay));
    TRY(ram_tier_verify(replay->snapshot, &replay->chunks, &replay->task->progress));
    return replay_finish(replay->task);
}

int replay_without_store(struct task *task) {
    struct replay replay = {.task = task};
    TRY(replay_foundations(&replay));
    TRY(replay_objects(&replay));
    return replay_globals(&replay);
}

int replay_state(struct task *task, struct snapshot *snapshot) {
    uint64_t region_bytes = torn_down_bytes(-1);
    struct replay replay = {.task = task, .snapshot = snapshot};
    int result = rebuild(&replay);
    chunk_list_free(&replay.chunks);
    chunk_list_free(&replay.in_dense);
    chunk_list_free(&replay.in_sparse);
    free(replay.dense);
    task_end_phase(task, "verify");
    if (result == -OUTCOME_RETRY)
        return fail(OUTCOME_RETRY, "%s; it needs %s of GPU memory, and room for its context",
                    failure_text(), size_text(region_bytes).text);
    return result;
}
