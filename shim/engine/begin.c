#include "shim/engine/begin.h"

#include "common/base/util.h"
#include "common/pool/eviction.h"
#include "common/store/open.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/engine/engine_thread.h"
#include "shim/engine/engines.h"
#include "shim/engine/identity.h"
#include "shim/engine/preflight.h"
#include "shim/engine/reread.h"
#include "shim/engine/save_device_memory.h"
#include "shim/objects/graphs/deferred.h"
#include "shim/objects/ipc/ipc.h"

#define ROOM_SLACK (64 * MIB)
#define STORE_SLACK GIB /* for all but device memory */

static int open_store(struct task *task, enum store_access access) {
    COPY_TEXT(task->store_path, task->request.store[0] ? task->request.store : settings()->store);
    if (task_is_dump(task) && task->fd_list.count) {
        task->folder = task->fd_list.fds[--task->fd_list.count];
        return store_open_folder(task->folder, task->store_path, access, &task->store);
    }
    if (task_is_dump(task))
        return fail(OUTCOME_RETRY, "the process has no descriptor to spare for the store");
    if (!task->store_path[0])
        return fail(OUTCOME_FAILED, "the process has no store: give one with --store");
    return store_open(task->store_path, access, &task->store);
}

static int report_gpus(struct report *report, uint64_t devices) {
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        if (devices >> device & 1)
            TRY(DRIVER_CALL(cuDeviceGetUuid_v2,
                            (CUuuid *)&report->gpu_needs[report->gpu_need_count++].gpu, device));
    return 0;
}

static int prepare_to_save(struct task *task) {
    const struct request *request = &task->request;
    struct preflight preflight;
    TRY(preflight_run(&preflight));
    TRY(engine_plan(task, &preflight.reasons));
    TRY(report_gpus(&task->report, preflight.devices));

    TRY(open_store(task, STORE_WRITE));
    /* It may need what killed processes have left, which otherwise goes only afterwards. */
    if (store_space(task->store) < preflight.device_bytes + STORE_SLACK)
        (void)store_gc(task->store);
    if (!request->saving.has_peers) /* the collector may be waiting for one of them */
        store_give_way(task->store, request->operation != OPERATION_SNAPSHOT, task->deadline_ns);
    bool replaces = request->operation == OPERATION_SUSPEND &&
                    strcmp(process.last_suspend.store, task->store_path) == 0;
    task->report.takes_precopy = request->operation != OPERATION_SNAPSHOT;
    task->report.compress =
        request->saving.has_compress ? request->saving.compress : (uint8_t)settings()->compress;
    process.has_slept |= request->saving.wakes_on_use;
    struct store_writer_options writing = {
        .durable = request->operation == OPERATION_SNAPSHOT,
        .precedes_durable = task_is_dump(task),
        .compress = task->report.compress,
        .reread = request->operation != OPERATION_SNAPSHOT,
        .on_reread = reread_count,
        .context = task,
        .lineage = identity_for(task),
        .transient = request->saving.wakes_on_use,
        .keep = settings()->keep,
        .outdates = request->operation == OPERATION_SNAPSHOT && settings()->keep,
        .replaces = replaces ? process.last_suspend.id : NULL,
        .follows = process.latest,
        .deadline_ns = task->deadline_ns,
    };
    int result = store_writer_new(task->store, &writing, &task->writer);
    task->is_put_off = task->may_be_put_off && result == -OUTCOME_RETRY;
    return result < 0 ? result : MIN(reread_spare_checked(task), 0);
}

/* Only the driver's restore fails for good, and it comes before the regions. The slack lets a
 * process that had the whole card pass. */
void report_suspension(struct report *report) {
    const struct footprint *footprint = &process.footprint;
    COPY_TEXT(report->engine, engine_name(process.engine));
    report->info.needed_bytes = footprint_bytes(footprint);
    for (size_t i = 0; i < footprint->count; i++) {
        const struct gpu_share *share = &footprint->shares[i];
        uint64_t bytes = share_bytes(footprint, i) - MIN(share->region_bytes, ROOM_SLACK);
        if (*settings()->pool && process.engine == ENGINE_REPLAY) /* it makes room for the rest */
            bytes = MIN(bytes, GRANULE);
        report->gpu_needs[i] =
            (struct gpu_need){share->gpu, (uint64_t)share->device, share_bytes(footprint, i),
                              process.driver_state == CU_PROCESS_STATE_CHECKPOINTED ? bytes : 0};
    }
    report->gpu_need_count = (uint32_t)footprint->count;
}

static int begin_while_suspended(struct task *task) {
    enum operation operation = task->request.operation;
    if (operation == OPERATION_SUSPEND && process.keeps_context && task->cause != CAUSE_EVICTION) {
        eviction_publish(MEMBER_LEAVING, 0, 0);
        TRY(engine_thread_run(engine_end_kept_context, NULL));
    }
    task->report.info = *snapshot_info(process.suspended_in);
    report_suspension(&task->report);
    task->report.already = operation == OPERATION_SUSPEND;
    bool wakes = task->request.saving.wakes_on_use;
    bool is_another_ranks_call = wakes && task->request.saving.asked_ns;
    if (operation == OPERATION_SUSPEND && task->cause == CAUSE_REQUEST && !is_another_ranks_call) {
        if (wakes && !process.can_wake)
            return fail(OUTCOME_REFUSED, "it was suspended without --wake-on-use; resume it first");
        gate_set_wake_on_use(wakes);
    }
    if (operation == OPERATION_RESUME)
        ipc_set_exports(EXPORTS_LATER, task->request.job);
    if (operation == OPERATION_SUSPEND || operation == OPERATION_RESUME)
        return 0;
    return fail(OUTCOME_REFUSED,
                "the process is suspended, in snapshot %s; resume it first, with `snapctl resume`",
                task->report.info.id);
}

/* Someone else may have changed the process's state since the idle thread looked. */
static int check_idle_request(struct task *task) {
    struct waker waker;
    bool has_peers = task->request.saving.has_peers;
    task->report.is_wanted = gate_is_wanted(&waker);
    if (task->cause == CAUSE_USE)
        task->report.already = !process.suspended || (!task->report.is_wanted && !has_peers);
    else if (task->cause == CAUSE_KEPT_CONTEXT)
        task->report.already = !process.keeps_context;
    else if ((process.suspended && !has_peers) || process.locked)
        return fail(OUTCOME_REFUSED, "the process is %s", process.locked ? "locked" : "suspended");
    else if (task->cause == CAUSE_EVICTION && !*settings()->pool)
        return fail(OUTCOME_REFUSED, "it is of the same job, and in no pool");
    return 0;
}

/* Until snapctl's last RELEASE, a failure in another process may still undo it. */
void task_note_answer(const struct task *task) {
    const struct request *request = &task->request;
    if (!request->saving.asked_ns || task->cause != CAUSE_REQUEST || task->report.already ||
        (task->reached != STEP_PUBLISH && task->reached != STEP_TEAR_DOWN) || !task_is_over(task) ||
        (request->saving.has_peers && task->step != STEP_RELEASE))
        return;
    process.answer = (struct answer){.operation = request->operation,
                                     .begun_ns = request->saving.begun_ns ? request->saving.begun_ns
                                                                          : task->stopped_ns,
                                     .info = task->report.info};
}

static void look_for_answer(struct task *task) {
    const struct request *request = &task->request;
    const struct answer *answer = &process.answer;
    task->report.already = request->saving.asked_ns &&
                           request->saving.asked_ns <= answer->begun_ns &&
                           request->operation == answer->operation;
    if (task->report.already)
        task->report.info = answer->info;
}

int task_begin(struct task *task) {
    enum operation operation = task->request.operation;
    task->folder = -1;
    task->report.can_wake_on_use = true;
    TRY(process_take_turn(operation, task->deadline_ns, &task->progress.cancelled));
    task->begun = true;
    task->begun_ns = monotonic_ns();
    task->launches = gate_launches();
    if (process.lost)
        return fail(OUTCOME_REFUSED, "the process has lost its GPU state, and can only be ended");
    if (task->cause != CAUSE_REQUEST)
        TRY(check_idle_request(task));
    else
        look_for_answer(task);
    if (task->report.already)
        return 0;
    if (process.suspended)
        return begin_while_suspended(task);

    if (operation == OPERATION_RESUME || operation == OPERATION_UNLOCK) {
        COPY_TEXT(task->report.engine, engine_name(process.engine));
        task->report.already = true;
        if (!task->request.locks) {
            process_set_locked(false);
            gate_open();
        }
    } else if (operation == OPERATION_LOCK) {
        task->report.already = process.locked;
    } else if (operation == OPERATION_ROLL_BACK) {
        deferred_finish();
        TRY(open_store(task, STORE_READ));
        TRY(snapshot_open(task->store, task->request.snapshot, &task->snapshot));
    } else if (task_is_dump(task) && process.locked) {
        return fail(OUTCOME_REFUSED, "cuda-checkpoint has locked the process; unlock it first");
    } else {
        TRY(prepare_to_save(task));
        if (operation == OPERATION_SNAPSHOT) {
            deferred_build_all(); /* the staging copy needs the lease */
            TRY(regions_find_held(task));
        }
    }
    task_end_phase(task, "prepare");
    return 0;
}
