#include "shim/engine/restore_at_start.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/engine/operation_task.h"
#include "shim/engine/replay.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"

static int adopt_log(struct snapshot *snapshot) {
    CLEANUP(log_free) struct log log = {0};
    TRY(log_read(snapshot, &log));
    /* Record numbers start at 1, and 0 is no object. */
    AUTO_FREE struct object **objects = calloc(log.count + 1, sizeof *objects);
    if (!objects)
        return fail_memory();
    for (size_t i = 0; i < log.count; i++) {
        struct record *record = &log.records[i];
        objects[i + 1] = object_adopt(record, objects[record->owner], objects[record->source]);
        if (!objects[i + 1])
            return fail_memory();
    }
    return 0;
}

static int rebuild(struct snapshot *snapshot) {
    struct task task = {.phase_start_ns = monotonic_ns()};
    TRY(adopt_log(snapshot));
    aliases_guard();
    TRY(replay_state(&task, snapshot));
    ipc_set_exports(EXPORTS_OPEN, 0);
    TRY(arena_adopt());
    TRY(allocations_adopt());

    FOR_EACH_OF(object, RECORD_CONTEXT)
        return driver_check(hook_cuCtxSetCurrent(object_handle(object)), "cuCtxSetCurrent");
    return 0;
}

int restore_into_new_process(const char *setting) {
    const char *colon = strchr(setting, ':');
    if (!colon || colon - setting != SNAPSHOT_ID_SIZE - 1)
        return fail(OUTCOME_USAGE, RESTORE_VARIABLE " is for snapctl to set, as ID:STORE");
    char id[SNAPSHOT_ID_SIZE] = {0};
    memcpy(id, setting, sizeof id - 1);

    CLEANUP(store_close_pointed) struct store *store = NULL;
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    TRY(store_open(colon + 1, STORE_READ, &store));
    TRY(snapshot_open(store, id, &snapshot));
    const char *reasons = snapshot_info(snapshot)->reasons;
    if (*reasons)
        return reasons_refuse(reasons, "replay it, because the log cannot rebuild");

    int result = rebuild(snapshot);
    if (result < 0)
        KEEPING_FAILURE((void)tear_down_state());
    return result;
}
