#include "shim/engine/task.h"

#include <signal.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/control/options.h"
#include "shim/engine/contents.h"
#include "shim/engine/heap.h"
#include "shim/engine/keep.h"
#include "shim/engine/steps.h"
#include "shim/engine/tally.h"
#include "shim/intercept/gate.h"
#include "shim/sharing/ties.h"
#include "shim/sleep/bell.h"
#include "shim/sleep/polls.h"

#define TIMEOUT_MS_MAX (1ULL << 40)
#define ROOM_SLACK (64 * MIB)
#define WAKE_PAUSE_MS 250 /* for the memory that a killed snapctl held to come free */
#define WAKE_ATTEMPTS 40

void task_end_phase(struct task *task, const char *name) {
    struct report *report = &task->report;
    uint64_t now = monotonic_ns();
    uint32_t index = 0;
    while (index < report->phase_count && strcmp(report->phases[index].name, name) != 0)
        index++;
    if (index < CONTROL_PHASES_MAX) {
        report->phase_count = MAX(report->phase_count, index + 1);
        COPY_TEXT(report->phases[index].name, name);
        report->phases[index].duration_ns += now - task->phase_start_ns;
    }
    say(LEVEL_DEBUG, "%s: %.1f ms", name, (double)(now - task->phase_start_ns) / NS_PER_MS);
    task->phase_start_ns = now;
}

static int open_store(struct task *task, enum store_access access) {
    COPY_TEXT(task->store_path, task->request.store[0] ? task->request.store : options()->store);
    if (task_is_dump(task) && task->parcel.count) {
        task->folder = task->parcel.fds[--task->parcel.count];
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
            TRY(DRIVER_CALL(cuDeviceGetUuid_v2, (CUuuid *)&report->rooms[report->room_count++].gpu,
                            device));
    return 0;
}

static int prepare_to_save(struct task *task, uint64_t deadline_ns) {
    const struct request *request = &task->request;
    struct survey survey;
    TRY(survey_take(&survey));
    TRY(engine_plan(task, &survey.reasons));
    TRY(report_gpus(&task->report, survey.devices));

    TRY(open_store(task, STORE_WRITE));
    if (!request->saving.has_company) /* the collector may be waiting for one of them */
        store_give_way(task->store, request->operation != OPERATION_SNAPSHOT, deadline_ns);
    bool replaces = request->operation == OPERATION_SUSPEND &&
                    strcmp(process.last_suspend.store, task->store_path) == 0;
    task->report.takes_ahead = request->operation != OPERATION_SNAPSHOT;
    task->report.compress =
        request->saving.has_compress ? request->saving.compress : (uint8_t)options()->compress;
    return store_writer_new(task->store,
                            &(struct store_writer_options){
                                .durable = request->operation == OPERATION_SNAPSHOT,
                                .precedes_durable = task_is_dump(task),
                                .compress = task->report.compress,
                                .reread = request->verify,
                                .replaces = replaces ? process.last_suspend.id : NULL,
                                .follows = process.latest,
                                .deadline_ns = deadline_ns,
                            },
                            &task->writer);
}

static void set_locked(bool locked) {
    LOCK_SCOPE(&process.lock);
    process.locked = locked;
}

/* Only the driver's restore fails for good, and it comes before the regions. The slack lets a
 * process that had the whole card pass. */
static void report_suspension(struct task *task) {
    const struct footprint *footprint = &process.footprint;
    COPY_TEXT(task->report.engine, engine_name(process.engine));
    task->report.info.needed_bytes = footprint_bytes(footprint);
    for (size_t i = 0; i < footprint->count; i++) {
        const struct gpu_share *share = &footprint->shares[i];
        uint64_t bytes = share_bytes(footprint, i) - MIN(share->region_bytes, ROOM_SLACK);
        if (*options()->pool && process.engine == ENGINE_REPLAY) /* it makes room for the rest */
            bytes = MIN(bytes, GRANULE);
        task->report.rooms[i] =
            (struct room){share->gpu, (uint64_t)share->device, share_bytes(footprint, i),
                          process.driver_state == CU_PROCESS_STATE_CHECKPOINTED ? bytes : 0};
    }
    task->report.room_count = (uint32_t)footprint->count;
}

static int begin_while_suspended(struct task *task) {
    enum operation operation = task->request.operation;
    task->report.info = *snapshot_info(process.suspended_in);
    report_suspension(task);
    task->report.already = operation == OPERATION_SUSPEND;
    if (operation == OPERATION_SUSPEND && task->cause == CAUSE_REQUEST) {
        bool wakes = task->request.saving.wakes_on_use;
        if (wakes && !process.can_wake)
            return fail(OUTCOME_REFUSED, "it was suspended without --wake-on-use; resume it first");
        gate_doze(wakes);
    }
    if (operation == OPERATION_RESUME)
        ties_set(LENDING_LATER, task->request.job);
    if (operation == OPERATION_SUSPEND || operation == OPERATION_RESUME)
        return 0;
    return fail(OUTCOME_REFUSED, "the process is suspended, in snapshot %s; resume it first",
                task->report.info.id);
}

/* Someone else may have changed the process's state since the keeper looked. */
static int check_keepers_wish(struct task *task) {
    struct waker waker;
    if (task->cause == CAUSE_USE)
        task->report.already = !process.suspended || !gate_is_wanted(&waker);
    else if (process.suspended || process.locked)
        return fail(OUTCOME_REFUSED, "the process is %s", process.locked ? "locked" : "suspended");
    return 0;
}

static int begin(struct task *task, uint64_t deadline_ns) {
    enum operation operation = task->request.operation;
    task->folder = -1;
    task->report.can_wake_on_use = true;
    TRY(process_take_turn(operation, deadline_ns, &task->progress.cancelled));
    task->begun = true;
    task->begun_ns = monotonic_ns();
    task->launches = gate_launches();
    if (process.lost)
        return fail(OUTCOME_REFUSED, "the process has lost its GPU state, and can only be ended");
    if (task->cause != CAUSE_REQUEST)
        TRY(check_keepers_wish(task));
    if (task->report.already)
        return 0;
    if (process.suspended)
        return begin_while_suspended(task);

    if (operation == OPERATION_RESUME || operation == OPERATION_UNLOCK) {
        COPY_TEXT(task->report.engine, engine_name(process.engine));
        task->report.already = true;
        if (!task->request.locks) {
            set_locked(false);
            gate_open();
        }
    } else if (operation == OPERATION_LOCK) {
        task->report.already = process.locked;
    } else if (operation == OPERATION_ROLL_BACK) {
        TRY(open_store(task, STORE_READ));
        TRY(snapshot_open(task->store, task->request.snapshot, &task->snapshot));
    } else if (task_is_dump(task) && process.locked) {
        return fail(OUTCOME_REFUSED, "cuda-checkpoint has locked the process; unlock it first");
    } else {
        TRY(prepare_to_save(task, deadline_ns));
        if (operation == OPERATION_SNAPSHOT)
            TRY(regions_find_held(task));
    }
    task_end_phase(task, "prepare");
    return 0;
}

int task_stop(struct task *task, uint64_t deadline_ns) {
    task->stopped_ns = monotonic_ns();
    int result = process.locked ? 0 : quiesce(deadline_ns);
    task->stopped = result == 0;
    if (task->stopped)
        ties_set(LENDING_LATER, task->request.job);
    task->report.stall_ns = MAX(task->report.stall_ns, monotonic_ns() - task->stopped_ns);
    task_end_phase(task, "drain");
    return result;
}

/* Polls are answered from here on, so that a use behind them can call an idle suspend off. */
static int stop(struct task *task) {
    TRY(task_stop(task, task->deadline_ns));
    process.can_wake = task->request.saving.wakes_on_use;
    if (!process.can_wake)
        return 0;
    TRY(polls_prepare());
    gate_doze(true);
    return 0;
}

void task_release(struct task *task) {
    if (!task->stopped)
        return;
    task->stopped = false;
    task->report.stall_ns = MAX(task->report.stall_ns, monotonic_ns() - task->stopped_ns);
    if (process.suspended) {
        task->snapshot = TAKE(process.suspended_in);
        if (task_is_dump(task)) /* now, so that snapctl finds it unpinned */
            snapshot_close(TAKE(task->snapshot));
        LOCK_SCOPE(&process.lock);
        process.suspended = false;
        process.locked = task->request.locks;
        process.replays += process.engine == ENGINE_REPLAY;
        process.arrivals++;
    }
    ties_set(LENDING_OPEN, 0);
    if (process.locked)
        gate_doze(false);
    else
        gate_open();
}

static int publish(struct task *task) {
    struct snapshot_info *info = &task->report.info;
    TRY(save_rest(task));
    COPY_TEXT(info->tag, task->request.tag[0] ? task->request.tag : options()->tag);
    TRY(store_writer_publish(task->writer, info));
    if (info->for_suspend) {
        COPY_TEXT(task->unneeded.id, info->id);
        COPY_TEXT(task->unneeded.store, task->store_path);
    }
    store_writer_free(TAKE(task->writer));
    if (info->for_suspend || info->for_dump) {
        TRY(snapshot_open(task->store, info->id, &task->snapshot));
    } else {
        LOCK_SCOPE(&process.lock);
        COPY_TEXT(process.latest, info->id);
    }
    chunk_list_free(&process.previous);
    process.previous = task->saved;
    task->saved = (struct chunk_list){0};
    task_end_phase(task, "publish");
    return 0;
}

static void become_suspended(struct task *task) {
    process.suspended_in = TAKE(task->snapshot);
    report_suspension(task);
    LOCK_SCOPE(&process.lock);
    process.suspended = true;
    if (task_is_dump(task))
        return;
    COPY_TEXT(process.latest, task->report.info.id);
    struct stored_suspend older = process.last_suspend;
    process.last_suspend = task->unneeded;
    task->unneeded = older;
}

static int take_loans_back(struct task *task) {
    ties_set(LENDING_TO_JOB, task->request.job);
    TRY(loans_tear_down());
    return loans_renew(task->request.job, &task->progress.cancelled);
}

static int suspend(struct task *task) {
    process.footprint = task->footprint;
    task->progress.must_finish = true;
    bool recovered = false;
    int result = loans_tear_down();
    if (result == 0)
        result = offers_recall(task->request.job);
    /* A borrower may be running, so nothing may be loaded over what it has written. */
    if (result < 0)
        KEEPING_FAILURE(recovered = take_loans_back(task) == 0);
    int given_up = recovered ? 0 : engine_give_up();
    if (given_up < 0 && !process.lost)
        KEEPING_FAILURE(recovered = engine_take_back(task, task->snapshot) == 0);
    result = given_up < 0 ? given_up : result;
    if (recovered)
        return result;
    become_suspended(task);
    if (result < 0 && !process.lost)
        failure_set("%s; the process is suspended", failure_text());
    task->stopped = false;
    return result;
}

static int tear_down(struct task *task) {
    int result = process.suspended ? engine_give_up() : suspend(task);
    if (process.suspended)
        task->stopped = false; /* the gate stays closed, for a later task to open */
    task_end_phase(task, "tear_down");
    return result;
}

static int resume(struct task *task) {
    if (!task_is_dump(task))
        task->stopped_ns = monotonic_ns();
    int result = task->is_copy ? copy_verify(task) : engine_take_back(task, process.suspended_in);
    /* Contexts and code need room too, and no one knows how much. */
    while (result == -OUTCOME_RETRY && !task->is_copy && !process.lost &&
           replay_await_departure(task))
        result = engine_take_back(task, process.suspended_in);
    task->stopped = result == 0;
    if (result < 0)
        ties_set(LENDING_ASLEEP, 0);
    return result;
}

static int roll_back_or_lose(struct task *task) {
    bool spoiled = false;
    int result = roll_back(task, &spoiled);
    task->report.info = *snapshot_info(task->snapshot);
    if (!spoiled)
        return result;
    process_lose();
    return fail(OUTCOME_FAILED, "%s; device memory is half rolled back, so the process is lost",
                failure_text());
}

static int take_heavy(void *argument) {
    struct task *task = argument;
    gate_exempt_thread();
    switch (task->step) {
    case STEP_SAVE:
        return save_state(task);
    case STEP_AHEAD:
        return copy_ahead(task);
    case STEP_TEAR_DOWN:
        return tear_down(task);
    case STEP_REVIVE:
        return copy_revive(task);
    case STEP_MEMORY:
        return copy_take_memory(task);
    default:
        return process.suspended ? resume(task) : roll_back_or_lose(task);
    }
}

static int take(struct task *task) {
    switch (task->step) {
    case STEP_BEGIN:
        return begin(task, task->deadline_ns);
    case STEP_STOP:
        return stop(task);
    case STEP_PUBLISH:
        return publish(task);
    case STEP_RELEASE:
        if (task->request.operation == OPERATION_LOCK && task->stopped)
            set_locked(true);
        task_release(task);
        return 0;
    case STEP_DETACH:
        return dump_detach(task);
    case STEP_ATTACH:
        return dump_attach(task);
    case STEP_ADOPT:
        return copy_adopt(task);
    default:
        return heap_run_at_home(take_heavy, task);
    }
}

/* Before the last reply goes out, so that the client's next question sees it. */
static void settle(struct task *task) {
    if (!task->is_counted)
        tally_add(task);
    task->is_counted = true;
    LOCK_SCOPE(&process.lock);
    process.operation = 0;
}

int task_step(struct task *task, enum step step, uint64_t timeout_ms) {
    if (!task_expects(task, step))
        return fail(OUTCOME_FAILED, "step %d is out of order", (int)step);
    gate_exempt_thread();
    task->step = step;
    task->phase_start_ns = monotonic_ns();
    task->deadline_ns = task->phase_start_ns + MIN(timeout_ms, TIMEOUT_MS_MAX) * NS_PER_MS;
    int result = take(task);
    if (step != STEP_RELEASE)
        task->has_failed = result < 0;
    if (step != STEP_STOP && step != STEP_RELEASE && (step != STEP_AHEAD || result < 0))
        task->reached = result < 0 ? STEP_RELEASE : step; /* all that may follow a failure */
    if (task->begun && task_is_over(task))
        settle(task);
    return result;
}

static void forget(const struct task *task) {
    const struct stored_suspend *suspend = &task->unneeded;
    bool is_elsewhere =
        strcmp(suspend->store, task->store_path) != 0; /* its own is collected next */
    CLEANUP(store_close_pointed) struct store *store = NULL;
    if (store_open(suspend->store, STORE_WRITE, &store) < 0 ||
        store_forget(store, suspend->id) < 0 || (is_elsewhere && store_collect(store) < 0))
        say(LEVEL_INFO, "snapshot %s was left in the store: %s", suspend->id, failure_text());
}

/* The dump has failed, or snapctl has died. The program goes on as if neither had happened. */
static int wake_unaided(void *argument) {
    struct task *task = argument;
    gate_exempt_thread();
    task->progress.must_finish = true;
    TRY(dump_attach_or_lose(task));
    int result = -OUTCOME_RETRY;
    bool borrows = ties_have_loans(); /* its lenders are waking too */
    for (int attempt = 0; attempt < WAKE_ATTEMPTS &&
                          (result == -OUTCOME_RETRY || (result == -OUTCOME_REFUSED && borrows));
         attempt++) {
        sleep_ns(WAKE_PAUSE_MS * NS_PER_MS);
        result = resume(task);
    }
    return result;
}

static void end_dump(struct task *task) {
    if (task->is_copy && process.suspended)
        (void)kill(getpid(), SIGKILL);
    bool gave_up = task->step == STEP_LOAD && !task->progress.cancelled; /* snapctl has said so */
    if (process.suspended && !process.lost && !task->stopped && !gave_up &&
        heap_run_at_home(wake_unaided, task) < 0)
        say(LEVEL_ERROR, "the dump failed, and then so did resuming: %s", failure_text());
    close_pointed(&task->folder);
}

void task_end(struct task *task) {
    if (!task->begun)
        return;
    save_end(task);
    if (task_is_dump(task))
        end_dump(task);
    /* Its lenders may not have finished, and would then give up the memory that it has opened. */
    if (task->request.operation == OPERATION_RESUME && task->stopped && ties_have_loans()) {
        task->step = STEP_TEAR_DOWN;
        (void)heap_run_at_home(take_heavy, task);
    }
    task_release(task);
    if (process.suspended)
        ties_set(LENDING_ASLEEP, 0);
    store_writer_free(TAKE(task->writer));
    /* A suspend that has failed is unlisted before its client can look. */
    if (task->request.operation == OPERATION_SUSPEND && !process.suspended &&
        task->unneeded.id[0] && store_forget(task->store, task->unneeded.id) == 0)
        task->unneeded.id[0] = 0;
    settle(task);
    process_end_turn();
    bell_ring();
}

void task_tidy(struct task *task) {
    if (!task->begun)
        return;
    chunk_list_free(&task->saved);
    free(task->held);
    free(task->regions);
    snapshot_close(task->snapshot);
    if (task->unneeded.id[0] && access(task->unneeded.store, F_OK) == 0)
        forget(task);
    keep_tidy_up(task);
    if (!task->is_copy) /* it would hold up the first request */
        heap_trim();
}
