#include "shim/engine/dump_restore_steps.h"

#include "common/base/util.h"
#include "common/protocol/lent_packs.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/engine/driver_checkpoint.h"
#include "shim/engine/identity.h"
#include "shim/engine/replay.h"
#include "shim/engine/reread.h"
#include "shim/engine/stats.h"
#include "shim/engine/workspaces.h"
#include "shim/objects/code/file_backing.h"
#include "shim/objects/code/module.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/arena.h"

#define ATTACH_PAUSE_NS (250 * NS_PER_MS)

static int keep_what_replay_reads(struct snapshot *snapshot) {
    FOR_EACH_OBJECT(object) {
        if (object->torn_down && object->image)
            TRY(module_keep_image(object, snapshot));
        if (object->torn_down && object->record.type == RECORD_GLOBAL) {
            void *bytes;
            TRY(snapshot_load(snapshot, &object->record.content, &bytes));
            free(atomic_exchange(&object->extra, bytes));
        }
    }
    return 0;
}

static void drop_kept_globals(void) {
    FOR_EACH_OF(object, RECORD_GLOBAL)
        free(atomic_exchange(&object->extra, NULL));
}

int dump_detach(struct task *task) {
    TRY(keep_what_replay_reads(process.suspended_in));
    backing_files_before_dump();
    task->detached = TAKE(process.suspended_in);
    packs_let_go(task->detached);
    store_close(TAKE(task->store));
    identity_unlock();
    task->report.store_fd = task->folder;
    task_end_phase(task, "detach");
    return 0;
}

static int open_by_name(struct task *task) {
    store_close(TAKE(task->store));
    TRY(store_open_folder(task->folder, task->store_path, STORE_READ, &task->store));
    (void)identity_lock(task->store);
    return snapshot_open(task->store, task->report.info.id, &process.suspended_in);
}

int dump_attach(struct task *task) {
    drop_kept_globals();
    ipc_set_exports(EXPORTS_LATER, task->request.job);
    if (process.suspended_in)
        return 0;
    int result = open_by_name(task);
    if (result == 0 || task->packs < 0)
        return result;
    TRY(packs_borrow(task->detached, task->packs));
    process.suspended_in = TAKE(task->detached);
    return 0;
}

static bool is_worth_waiting_out(int result) {
    return (result == -OUTCOME_RETRY || result == -OUTCOME_FAILED) && !process_summary().is_exiting;
}

/* Its only copy is in there, so it waits out a shortage or a disk's failure. snapctl, if it lives,
 * keeps the snapshot meanwhile. */
int dump_attach_or_lose(struct task *task) {
    int result = dump_attach(task);
    if (is_worth_waiting_out(result))
        say(LEVEL_WARN, "the process waits until it can open its snapshot: %s", failure_text());
    while (is_worth_waiting_out(result)) {
        sleep_ns(ATTACH_PAUSE_NS);
        result = dump_attach(task);
    }
    if (result == 0)
        return 0;
    process_lose();
    return fail(-result, "%s; its device memory was in there, so the process is lost",
                failure_text());
}

int dump_copy_adopt(struct task *task) {
    task->report.phase_count = 0;
    memset(task->report.phases, 0, sizeof task->report.phases);
    ipc_set_exports(EXPORTS_LATER, task->request.job);
    close_pointed(&task->folder);
    backing_files_in_copy();
    stats_reset();
    identity_become_copy();
    gate_use_membarrier(); /* the kernel's registration may not have come along */
    process.last_suspend = (struct stored_suspend){0};
    LOCK_SCOPE(&process.lock);
    COPY_TEXT(process.latest, task->request.snapshot);
    return 0;
}

static int compare_regions(const void *a, const void *b) {
    const struct record *first = &(*(struct object *const *)a)->record;
    const struct record *second = &(*(struct object *const *)b)->record;
    if (first->memory.device != second->memory.device)
        return first->memory.device > second->memory.device ? 1 : -1;
    return records_compare_ranges(first, second);
}

int dump_copy_replay(struct task *task) {
    TRY(checkpoint_restore(&task->request.moves));
    task_end_phase(task, "driver");
    TRY(replay_without_store(task));
    drop_kept_globals();
    TRY(objects_by_address(RECORD_BIT(REGION), &task->regions, &task->region_count));
    qsort(task->regions, task->region_count, sizeof *task->regions, compare_regions);
    return 0;
}

int dump_copy_take_memory(struct task *task) {
    if (task->fd_list.count == 0)
        return fail(OUTCOME_RETRY, "the copy has no descriptors to spare for its device memory");
    if (task->fd_list.count > task->region_count - task->regions_taken)
        return fail(OUTCOME_DAMAGED, "the snapshot has more regions than its process");
    for (size_t i = 0; i < task->fd_list.count; i++) {
        struct object *region = task->regions[task->regions_taken++];
        TRY(region_import(region, task->fd_list.fds[i]));
        TRY(exports_keep_descriptor(region, &task->fd_list.fds[i]));
    }
    task_end_phase(task, "map");
    return 0;
}

/* snapctl has checked what it loaded. This shows that each part arrived where it belongs. */
int dump_copy_verify(struct task *task) {
    if (task->regions_taken != task->region_count)
        return fail(OUTCOME_FAILED, "the copy got only %zu of its %zu regions of device memory",
                    task->regions_taken, task->region_count);
    TRY(replay_mappings());
    TRY(workspaces_verify(NULL, &process.previous));
    TRY(replay_finish(task));
    reread_note_restored(task->request.snapshot, task->request.store);
    task_end_phase(task, "verify");
    return 0;
}
