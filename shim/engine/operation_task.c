#include "shim/engine/operation_task.h"

#include <malloc.h>
#include <signal.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/pool/idle_futex.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/engine/begin.h"
#include "shim/engine/dump_restore_steps.h"
#include "shim/engine/engine_thread.h"
#include "shim/engine/engines.h"
#include "shim/engine/load_regions.h"
#include "shim/engine/precopy.h"
#include "shim/engine/quiesce.h"
#include "shim/engine/ranks.h"
#include "shim/engine/replay.h"
#include "shim/engine/retention.h"
#include "shim/engine/rollback.h"
#include "shim/engine/save.h"
#include "shim/engine/stats.h"
#include "shim/objects/context/polls_while_asleep.h"
#include "shim/objects/graphs/deferred.h"
#include "shim/objects/ipc/ipc.h"

#define TIMEOUT_MS_MAX (1ULL << 40)
#define WAKE_PAUSE_MS 250 /* for the memory that a killed snapctl held to come free */
#define WAKE_ATTEMPTS 40

bool task_expects(const struct task *task, enum step step) {
    return (step == STEP_RELEASE || !task->report.already) &&
           steps_allow(task->request.operation, task->reached, task->stopped, step);
}

bool task_is_over(const struct task *task) {
    enum operation operation = task->request.operation;
    if (operation == OPERATION_DUMP)
        return !process.suspended && (task->reached == STEP_RELEASE || task->reached == STEP_LOAD);
    if ((operation == OPERATION_SNAPSHOT && task->reached == STEP_PUBLISH) ||
        (operation == OPERATION_LOCK && process.locked))
        return true;
    return task->report.already || task->reached == STEP_RELEASE ||
           task->reached == STEP_TEAR_DOWN || (task->reached == STEP_LOAD && !task->stopped);
}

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

int task_stop(struct task *task, uint64_t deadline_ns) {
    if (!task->is_stopping)
        task->stopped_ns = monotonic_ns();
    int result = process.locked ? 0 : quiesce(deadline_ns);
    task->stopped = result == 0;
    task->is_stopping = !task->stopped;
    if (task->stopped)
        ipc_set_exports(EXPORTS_LATER, task->request.job);
    task->report.stall_ns = MAX(task->report.stall_ns, monotonic_ns() - task->stopped_ns);
    task_end_phase(task, "drain");
    return result;
}

/* Polls are answered from here on, so that a use behind them can call an idle suspend off. */
static int stop(struct task *task) {
    TRY(task_stop(task, task->deadline_ns));
    process.can_wake = task->request.saving.wakes_on_use;
    if (task->request.operation == OPERATION_SUSPEND)
        TRY(polls_prepare());
    if (process.can_wake)
        gate_set_wake_on_use(true);
    return 0;
}

/* One whose work has not ended stays as it is, for it is the one that the others must catch up
 * with. */
static void advance(struct task *task) {
    if (!task->stopped || process.locked || process.suspended)
        return;
    task->stopped = false;
    task->is_stopping = true;
    ipc_set_exports(EXPORTS_OPEN, 0);
    quiesce_advance(task->request.saving.launches, task->deadline_ns);
}

void task_release(struct task *task) {
    if (!task->stopped && !task->is_stopping)
        return;
    task->stopped = task->is_stopping = false;
    task->report.stall_ns = MAX(task->report.stall_ns, monotonic_ns() - task->stopped_ns);
    if (process.suspended) {
        task->snapshot = TAKE(process.suspended_in);
        if (task_is_dump(task)) /* now, so that snapctl finds it unpinned */
            snapshot_close(TAKE(task->snapshot));
        LOCK_SCOPE(&process.lock);
        process.suspended = process.keeps_context = false;
        process.locked = task->request.locks;
        process.replays += process.engine == ENGINE_REPLAY;
        process.arrivals++;
        process.arrived_ns = monotonic_ns();
    }
    ipc_set_exports(EXPORTS_OPEN, 0);
    gate_set_answers_polls(false);
    if (process.locked)
        gate_set_wake_on_use(false);
    else
        gate_open();
}

static int publish(struct task *task) {
    struct snapshot_info *info = &task->report.info;
    TRY(save_rest(task));
    COPY_TEXT(info->tag, task->request.tag[0] ? task->request.tag : settings()->tag);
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

static void become_suspended(struct task *task, bool keeps_context) {
    process.suspended_in = TAKE(task->snapshot);
    report_suspension(&task->report);
    /* PyTorch ends a rank whose watchdog has been stuck for eight minutes. */
    gate_set_answers_polls(!process.closes_driver);
    LOCK_SCOPE(&process.lock);
    process.suspended = true;
    process.keeps_context = keeps_context;
    if (task_is_dump(task))
        return;
    COPY_TEXT(process.latest, task->report.info.id);
    struct stored_suspend older = process.last_suspend;
    process.last_suspend = task->unneeded;
    task->unneeded = older;
}

static int take_imports_back(struct task *task) {
    ipc_set_exports(EXPORTS_TO_JOB, task->request.job);
    TRY(imports_tear_down());
    return imports_renew(task->request.job, 0, &task->progress.cancelled);
}

static int suspend(struct task *task) {
    process.footprint = task->footprint;
    task->progress.must_finish = true;
    bool keeps_context = task->cause == CAUSE_EVICTION && process.engine == ENGINE_REPLAY;
    if (keeps_context)
        process.engine = ENGINE_MEMORY;
    if (process.engine != ENGINE_REPLAY) /* they need the memory that is about to go */
        deferred_build_all();
    bool recovered = false;
    int result = imports_tear_down(); /* giving up tries again */
    int released = exports_await_release(task->request.job);
    /* An importer may be running, so nothing may be loaded over what it has written. */
    if (released < 0)
        KEEPING_FAILURE(recovered = take_imports_back(task) == 0);
    result = released < 0 ? released : result;
    int given_up = recovered ? 0 : engine_give_up();
    /* Its exporters are going on with the teardown, so an importer can only resume with them. */
    if (given_up < 0 && !process.lost && !ipc_has_imports())
        KEEPING_FAILURE(recovered = engine_take_back(task, task->snapshot) == 0);
    result = given_up < 0 ? given_up : result;
    if (recovered)
        return result;
    become_suspended(task, keeps_context);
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
    int result =
        task->is_copy ? dump_copy_verify(task) : engine_take_back(task, process.suspended_in);
    /* Contexts and code need room too, and no one knows how much. */
    while (result == -OUTCOME_RETRY && !task->is_copy && !process.lost &&
           region_load_await_departure(task) && !task->has_offered)
        result = engine_take_back(task, process.suspended_in);
    task->stopped = result == 0;
    if (result < 0)
        ipc_set_exports(EXPORTS_ASLEEP, 0);
    return result;
}

static int take_heavy(void *argument) {
    struct task *task = argument;
    switch (task->step) {
    case STEP_SAVE:
        return save_state(task);
    case STEP_PRECOPY:
        return precopy(task);
    case STEP_TEAR_DOWN:
        return tear_down(task);
    case STEP_REPLAY:
        return dump_copy_replay(task);
    case STEP_MEMORY:
        return dump_copy_take_memory(task);
    default:
        return process.suspended ? resume(task) : roll_back(task);
    }
}

static int take(struct task *task) {
    switch (task->step) {
    case STEP_BEGIN:
        task->packs = -1;
        return task_begin(task);
    case STEP_STOP:
        return stop(task);
    case STEP_PUBLISH:
        return publish(task);
    case STEP_RELEASE:
        if (task->request.saving.launches) {
            advance(task);
            return 0;
        }
        if (task->request.operation == OPERATION_LOCK && task->stopped)
            process_set_locked(true);
        task_release(task);
        return 0;
    case STEP_DETACH:
        return dump_detach(task);
    case STEP_ATTACH:
        return dump_attach(task);
    case STEP_ADOPT:
        return dump_copy_adopt(task);
    default:
        return engine_thread_run(take_heavy, task);
    }
}

/* Before the last reply goes out, so that the client's next question sees it. */
static void settle(struct task *task) {
    if (!task->is_counted)
        stats_add(task);
    task->is_counted = true;
    task_note_answer(task);
    LOCK_SCOPE(&process.lock);
    process.operation = 0;
}

int task_step(struct task *task, enum step step, uint64_t timeout_ms) {
    if (!task_expects(task, step))
        return fail(OUTCOME_FAILED, "step %d is out of order", (int)step);
    task->step = step;
    if (task->begun)
        ranks_note_step(task->request.job, step);
    task->phase_start_ns = monotonic_ns();
    task->deadline_ns = task->phase_start_ns + MIN(timeout_ms, TIMEOUT_MS_MAX) * NS_PER_MS;
    int result = take(task);
    if (step != STEP_RELEASE)
        task->has_failed = result < 0;
    if (result < 0 && step != STEP_STOP)
        task->reached = STEP_RELEASE; /* all that may follow a failure */
    else if (step_advances(step))
        task->reached = step;
    if (task->begun && task_is_over(task))
        settle(task);
    return result;
}

static int take_own_step(void *context, enum step step, uint64_t timeout_ms) {
    struct task *task = context;
    /* Only another process can make sure of the memory without which that fails for good. */
    if (step == STEP_LOAD && process.driver_state == CU_PROCESS_STATE_CHECKPOINTED)
        return fail(OUTCOME_RETRY, "it is in the driver's checkpoint; resume it with snapctl");
    if (step != STEP_STOP) /* a long save must leave time to undo a teardown that fails */
        timeout_ms = TASK_TIMEOUT_MS;
    if (step == STEP_LOAD && task->cause == CAUSE_USE) /* its turn for memory may be slow to come */
        timeout_ms = UINT64_MAX;
    TRY(task_step(task, step, timeout_ms));
    return task->report.already ? STEPS_DONE : 0;
}

int task_run(struct task *task) {
    task->request.job = realtime_ns(); /* without one, its exporters take it for the program */
    uint64_t deadline_ns = monotonic_ns() + TASK_TIMEOUT_MS * NS_PER_MS;
    return steps_run(&(struct stepper){take_own_step, task, &deadline_ns, false},
                     task->request.operation);
}

static void forget(const struct task *task) {
    const struct stored_suspend *suspend = &task->unneeded;
    bool is_elsewhere =
        strcmp(suspend->store, task->store_path) != 0; /* its own is collected next */
    CLEANUP(store_close_pointed) struct store *store = NULL;
    if (store_open(suspend->store, STORE_WRITE, &store) < 0 ||
        store_forget(store, suspend->id) < 0 || (is_elsewhere && store_gc(store) < 0))
        say(LEVEL_INFO, "snapshot %s was left in the store: %s", suspend->id, failure_text());
}

/* The dump has failed, or snapctl has died. The program goes on as if neither had happened. */
static int wake_unaided(void *argument) {
    struct task *task = argument;
    task->progress.must_finish = true;
    TRY(dump_attach_or_lose(task));
    task->progress.cancelled = false;
    int result = -OUTCOME_RETRY;
    for (int attempt = 0; attempt < WAKE_ATTEMPTS && result == -OUTCOME_RETRY; attempt++) {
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
        engine_thread_run(wake_unaided, task) < 0)
        say(LEVEL_ERROR, "the dump failed, and then so did resuming: %s", failure_text());
    close_pointed(&task->folder);
    close_pointed(&task->packs);
    snapshot_close(TAKE(task->detached));
}

/* snapctl may have gone just as it sent the step that cannot be undone: TEAR_DOWN, or the RELEASE
 * after LOAD. All ranks take that if any was given it, and otherwise all go back. */
static bool must_tear_down(const struct task *task) {
    uint64_t job = task->request.job;
    bool is_undecided = task->stopped && task->request.saving.has_peers && !task->is_copy;
    if (is_undecided) /* one that starts over must not get memory that is about to go */
        ipc_set_exports(EXPORTS_LATER, job);
    ranks_note_end();
    if (!is_undecided)
        return false;
    if (!process.suspended)
        return task->reached == STEP_PUBLISH && ranks_were_given(job, STEP_TEAR_DOWN);
    /* After a dump they all wake in any case. */
    return (!task_is_dump(task) || ipc_has_imports()) && !ranks_were_given(job, STEP_RELEASE);
}

void task_end(struct task *task) {
    if (!task->begun)
        return;
    save_end(task);
    if (must_tear_down(task)) {
        task->step = STEP_TEAR_DOWN;
        (void)engine_thread_run(take_heavy, task);
    }
    if (task_is_dump(task))
        end_dump(task);
    task_release(task);
    if (process.suspended)
        ipc_set_exports(EXPORTS_ASLEEP, 0);
    store_writer_free(TAKE(task->writer));
    /* A suspend that has failed is unlisted before its client can look. */
    if (task->request.operation == OPERATION_SUSPEND && !process.suspended &&
        task->unneeded.id[0] && store_forget(task->store, task->unneeded.id) == 0)
        task->unneeded.id[0] = 0;
    settle(task);
    process_end_turn();
    idle_futex_signal();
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
    retention_tidy_up(task);
    if (!task->is_copy) /* it would hold up the first request */
        (void)malloc_trim(0);
}
