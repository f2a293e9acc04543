/* Gives the GPU up, and takes it back by replaying the log. */
#include "common/base/util.h"
#include "shim/engine/contents.h"
#include "shim/objects/arena.h"
#include "shim/objects/context.h"
#include "shim/objects/function.h"
#include "shim/objects/vmm.h"

#define FOUNDATIONS                                                                                \
    (RECORD_BIT(ARENA) | RECORD_BIT(RESERVATION) | RECORD_BIT(CONTEXT) | RECORD_BIT(LIMIT))

int enter_context_of(struct object *object) {
    const struct object *context = object_context(object);
    return context && context->real ? DRIVER_CALL(cuCtxSetCurrent, context->real) : 0;
}

int open_workspace(struct workspace *workspace) {
    FOR_EACH_OBJECT(object) {
        if (context_is_active(object)) {
            TRY(enter_context_of(object));
            return workspace_open(workspace);
        }
    }
    return 0;
}

/* Goes on after a failure, to free as much as it can. */
int tear_down_state(enum engine engine) {
    TRY(vmm_tear_down()); /* a region that went would take the memory from under a mapping that
                             stays */
    int result = 0;
    FOR_EACH_OBJECT(object)
        if (object->record.type == RECORD_REGION && !object->torn_down)
            result = region_tear_down(object) < 0 ? -OUTCOME_FAILED : result;
    FOR_EACH_OBJECT(object)
        if (engine == ENGINE_REPLAY && context_is_active(object))
            result = context_tear_down(object) < 0 ? -OUTCOME_FAILED : result;
    return result;
}

static int replay_types(unsigned types, struct snapshot *snapshot) {
    FOR_EACH_OBJECT(object) {
        const struct kind *kind = kinds[object->record.type];
        if (!(types >> object->record.type & 1) || !object->torn_down)
            continue;
        if (kind->replay) {
            TRY(enter_context_of(object));
            int result = kind->replay(object, snapshot);
            if (result < 0)
                return fail(-result, "cannot rebuild the %s: %s",
                            record_type_name(object->record.type), failure_text());
        }
        object->torn_down = false;
    }
    return 0;
}

int replay_mappings(void) {
    return replay_types(VMM_TYPES, NULL);
}

/* Asking first keeps a resume that cannot succeed from starving the card's other users. */
static int check_room(uint64_t needed) {
    size_t free_bytes = 0, total = 0;
    if (needed)
        TRY(DRIVER_CALL(cuMemGetInfo_v2, &free_bytes, &total));
    return needed <= free_bytes
               ? 0
               : fail(OUTCOME_RETRY, "only %s is free", size_text(free_bytes).text);
}

struct replay {
    struct task *task;
    struct snapshot *snapshot;
    enum engine engine;
    struct workspace workspace;
    struct chunk_list chunks;
};

static int load_regions(struct replay *replay) {
    AUTO_FREE struct object **regions = NULL;
    size_t region_count = 0, count = 0;
    TRY(objects_by_address(RECORD_BIT(REGION), &regions, &region_count));
    for (size_t i = 0; i < region_count; i++)
        count += chunk_count(regions[i]->record.content.size);
    TRY(chunk_list_reserve(&replay->chunks, count));
    for (size_t i = 0; i < region_count; i++)
        TRY(chunks_append(replay->snapshot, &regions[i]->record.content, regions[i]->record.handle,
                          &replay->chunks));
    TRY(DRIVER_CALL(cuCtxSetCurrent, replay->workspace.context));
    TRY(replay_types(RECORD_BIT(REGION), replay->snapshot));
    TRY(replay_mappings());
    task_end_phase(replay->task, "map");

    TRY(chunks_load(&replay->workspace, replay->snapshot, &replay->chunks,
                    &replay->task->progress));
    task_end_phase(replay->task, "transfer");
    return 0;
}

static int replay_objects(struct replay *replay) {
    if (replay->engine != ENGINE_REPLAY)
        return 0;
    TRY(replay_types(~(FOUNDATIONS | RECORD_BIT(REGION) | VMM_TYPES), replay->snapshot));
    TRY(DRIVER_CALL(cuCtxSetCurrent, replay->workspace.context));
    if (replay->workspace.context)
        kernels_warm_up();
    return 0;
}

static int replay_globals(struct replay *replay) {
    CLEANUP(globals_free) struct globals globals = {0};
    TRY(DRIVER_CALL(cuCtxSetCurrent, replay->workspace.context));
    if (replay->engine == ENGINE_REPLAY) {
        TRY(globals_list(&globals));
        TRY(globals_read(&replay->workspace, &globals));
        TRY(globals_load(replay->snapshot, &globals));
        TRY(aliases_rebuild());
    }
    task_end_phase(replay->task, "objects");
    return 0;
}

static int replay_foundations(struct replay *replay) {
    if (replay->engine == ENGINE_REPLAY)
        TRY(aliases_check());
    TRY(replay_types(FOUNDATIONS, replay->snapshot));
    TRY(open_workspace(&replay->workspace));
    task_end_phase(replay->task, "context");
    return 0;
}

/* Loading code takes no bus time, so it hides behind the transfer. */
static int replay_part(void *replay, unsigned part) {
    return part == 0 ? replay_objects(replay) : load_regions(replay);
}

static int rebuild(struct replay *replay, uint64_t region_bytes) {
    TRY(replay_foundations(replay));
    TRY(check_room(region_bytes));
    TRY(run_parallel(2, replay_part, replay));
    TRY(replay_globals(replay));
    return chunks_verify(&replay->workspace, replay->snapshot, &replay->chunks);
}

int replay_without_store(struct task *task, enum engine engine, struct workspace *workspace) {
    struct replay replay = {.task = task, .engine = engine};
    int result = replay_foundations(&replay);
    *workspace = replay.workspace;
    TRY(result);
    TRY(replay_objects(&replay));
    return replay_globals(&replay);
}

int replay_state(struct task *task, struct snapshot *snapshot, enum engine engine) {
    uint64_t region_bytes = 0;
    FOR_EACH_OBJECT(object)
        if (object->record.type == RECORD_REGION && object->torn_down)
            region_bytes += object->record.memory.size;

    struct replay replay = {.task = task, .snapshot = snapshot, .engine = engine};
    int result = rebuild(&replay, region_bytes);
    workspace_close(&replay.workspace);
    chunk_list_free(&replay.chunks);
    task_end_phase(task, "verify");
    if (result == -OUTCOME_RETRY)
        return fail(OUTCOME_RETRY, "%s; it needs %s of GPU memory, and room for its context",
                    failure_text(), size_text(region_bytes).text);
    return result;
}
