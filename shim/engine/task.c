#include "shim/engine/task.h"

#include <stdio.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/control/options.h"
#include "shim/engine/heap.h"
#include "shim/engine/steps.h"
#include "shim/intercept/gate.h"
#include "shim/objects/aliases.h"

#define TURN_POLL_MS 2
#define TIMEOUT_MS_MAX (1ULL << 40)

static struct {
    pthread_mutex_t lock; /* for what process_describe() reads */
    bool busy, exiting;
    enum operation operation; /* under way, or 0 */
    bool lost;
    struct snapshot *suspended_in; /* NULL while it has its GPU */
    char latest[SNAPSHOT_ID_SIZE];
    uint64_t replays;

    /* The rest belongs to the task that runs. */
    struct chunk_list previous;
    struct stored_suspend last_suspend;
} process = {.lock = PTHREAD_MUTEX_INITIALIZER};

static atomic_bool is_forked_child;

#define COPY_TEXT(array, text) (void)snprintf(array, sizeof(array), "%s", text)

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

static bool try_to_take_turn(enum operation operation) {
    LOCK_SCOPE(&process.lock);
    if (process.busy || process.exiting)
        return false;
    process.busy = true;
    process.operation = operation;
    return true;
}

/* Returns whether the last task has ended. */
static bool bar_new_tasks(void) {
    LOCK_SCOPE(&process.lock);
    process.exiting = true;
    return !process.busy;
}

/* The driver must not shut down under a task, and the runtime's last calls must not wait for a
 * resume that may never come. */
static void on_exit_of_program(void) {
    if (is_forked_child)
        return;
    while (!bar_new_tasks())
        sleep_ns(TURN_POLL_MS * NS_PER_MS);
    if (process.suspended_in)
        gate_fail(CUDA_ERROR_DEINITIALIZED);
}

static int take_turn(struct task *task, uint64_t deadline_ns) {
    while (!try_to_take_turn(task->request.operation)) {
        if (monotonic_ns() >= deadline_ns || task->progress.cancelled)
            return fail(OUTCOME_RETRY, "timed out: the process is busy with another operation");
        sleep_ns(TURN_POLL_MS * NS_PER_MS);
    }
    task->begun = true;
    (void)atexit(on_exit_of_program); /* anew, to run before any that were added since */
    return 0;
}

static int open_store(struct task *task, enum store_access access) {
    COPY_TEXT(task->store_path, task->request.store[0] ? task->request.store : options()->store);
    if (!task->store_path[0])
        return fail(OUTCOME_FAILED, "the process has no store: give one with --store");
    return store_open(task->store_path, access, &task->store);
}

static int prepare_to_save(struct task *task, uint64_t deadline_ns) {
    const struct request *request = &task->request;
    if (request->engine[0] && strcmp(request->engine, "auto") != 0 &&
        strcmp(request->engine, "replay") != 0)
        return fail(OUTCOME_REFUSED, "the process has no engine called %s", request->engine);
    struct survey survey;
    TRY(survey_for(request->operation, &survey));

    TRY(open_store(task, STORE_WRITE));
    bool suspends = request->operation == OPERATION_SUSPEND;
    bool replaces = suspends && strcmp(process.last_suspend.store, task->store_path) == 0;
    return store_writer_new(task->store,
                            &(struct store_writer_options){
                                .durable = !suspends,
                                .reread = request->verify,
                                .replaces = replaces ? process.last_suspend.id : NULL,
                                .deadline_ns = deadline_ns,
                            },
                            &task->writer);
}

static int begin(struct task *task, uint64_t deadline_ns) {
    enum operation operation = task->request.operation;
    TRY(take_turn(task, deadline_ns));
    COPY_TEXT(task->report.engine, "replay");
    if (process.lost)
        return fail(OUTCOME_REFUSED, "the process has lost its GPU state, and can only be ended");
    if (process.suspended_in)
        task->report.info = *snapshot_info(process.suspended_in);
    task->report.already =
        operation == (process.suspended_in ? OPERATION_SUSPEND : OPERATION_RESUME);
    if (task->report.already || operation == OPERATION_RESUME)
        return 0;
    if (process.suspended_in)
        return fail(OUTCOME_REFUSED, "the process is suspended, in snapshot %s; resume it first",
                    task->report.info.id);

    if (operation == OPERATION_ROLL_BACK) {
        TRY(open_store(task, STORE_READ));
        TRY(snapshot_open(task->store, task->request.snapshot, &task->snapshot));
    } else {
        TRY(prepare_to_save(task, deadline_ns));
    }
    task_end_phase(task, "prepare");
    return 0;
}

static int stop(struct task *task, uint64_t deadline_ns) {
    task->stopped_ns = monotonic_ns();
    int result = quiesce(deadline_ns);
    task->stopped = result == 0;
    task->report.stall_ns = MAX(task->report.stall_ns, monotonic_ns() - task->stopped_ns);
    task_end_phase(task, "drain");
    return result;
}

static void release(struct task *task) {
    if (!task->stopped)
        return;
    gate_open();
    task->stopped = false;
    task->report.stall_ns = MAX(task->report.stall_ns, monotonic_ns() - task->stopped_ns);
    if (task->request.operation == OPERATION_RESUME) {
        LOCK_SCOPE(&process.lock);
        task->snapshot = TAKE(process.suspended_in);
        process.replays++;
    }
}

static int publish(struct task *task) {
    struct snapshot_info *info = &task->report.info;
    COPY_TEXT(info->tag, task->request.tag[0] ? task->request.tag : options()->tag);
    TRY(store_writer_publish(task->writer, info));
    if (info->for_suspend) {
        COPY_TEXT(task->unneeded.id, info->id);
        COPY_TEXT(task->unneeded.store, task->store_path);
        TRY(snapshot_open(task->store, info->id, &task->snapshot));
    } else {
        LOCK_SCOPE(&process.lock);
        COPY_TEXT(process.latest, info->id);
    }
    store_writer_free(TAKE(task->writer));
    chunk_list_free(&process.previous);
    process.previous = task->saved;
    task->saved = (struct chunk_list){0};
    task_end_phase(task, "publish");
    return 0;
}

static void become_suspended(struct task *task) {
    struct stored_suspend older = process.last_suspend;
    process.last_suspend = task->unneeded;
    task->unneeded = older;
    LOCK_SCOPE(&process.lock);
    process.suspended_in = TAKE(task->snapshot);
    COPY_TEXT(process.latest, task->report.info.id);
}

/* A failed resume leaves the process suspended, and holding nothing. */
static int load(struct task *task, struct snapshot *snapshot) {
    int result = replay_state(task, snapshot);
    if (result < 0)
        KEEPING_FAILURE((void)tear_down_state());
    return result;
}

static int tear_down(struct task *task) {
    int result = tear_down_state();
    if (task->request.operation == OPERATION_SUSPEND) {
        aliases_fence();
        bool recovered = false;
        task->progress.must_finish = true;
        if (result < 0)
            KEEPING_FAILURE(recovered = load(task, task->snapshot) == 0);
        if (recovered)
            return result;
        become_suspended(task);
        if (result < 0)
            failure_set("%s; the process is suspended", failure_text());
    }
    task->stopped = false; /* the gate stays closed, for a later task to open */
    task_end_phase(task, "tear_down");
    return result;
}

static int resume(struct task *task) {
    task->stopped_ns = monotonic_ns();
    TRY(load(task, process.suspended_in));
    task->stopped = true;
    return 0;
}

static int roll_back_or_lose(struct task *task) {
    bool spoiled = false;
    int result = roll_back(task, &spoiled);
    task->report.info = *snapshot_info(task->snapshot);
    if (!spoiled)
        return result;
    gate_fail(CUDA_ERROR_UNKNOWN);
    LOCK_SCOPE(&process.lock);
    process.lost = true;
    return fail(OUTCOME_FAILED, "%s; device memory is half rolled back, so the process is lost",
                failure_text());
}

static bool may_follow(const struct task *task, enum step step) {
    enum operation operation = task->request.operation;
    bool saves = operation == OPERATION_SNAPSHOT || operation == OPERATION_SUSPEND;
    bool resumes = operation == OPERATION_RESUME;
    bool fresh = task->reached == STEP_BEGIN && !task->report.already;
    switch (step) {
    case STEP_BEGIN:
        return !task->begun && operation >= OPERATION_SNAPSHOT && operation <= OPERATION_ROLL_BACK;
    case STEP_STOP:
        return fresh && !resumes && !task->stopped;
    case STEP_SAVE:
        return fresh && saves && task->stopped;
    case STEP_PUBLISH:
        return task->reached == STEP_SAVE && (task->stopped || operation == OPERATION_SNAPSHOT);
    case STEP_LOAD:
        return fresh && !saves && task->stopped != resumes;
    case STEP_TEAR_DOWN:
        return task->stopped && (resumes || operation == OPERATION_SUSPEND) &&
               task->reached == (resumes ? STEP_LOAD : STEP_PUBLISH);
    default:
        return step == STEP_RELEASE;
    }
}

static int take_heavy(void *argument) {
    struct task *task = argument;
    gate_exempt_thread();
    if (task->step == STEP_SAVE)
        return save_state(task, &process.previous);
    if (task->step == STEP_TEAR_DOWN)
        return tear_down(task);
    return task->request.operation == OPERATION_RESUME ? resume(task) : roll_back_or_lose(task);
}

static int take(struct task *task, uint64_t deadline_ns) {
    switch (task->step) {
    case STEP_BEGIN:
        return begin(task, deadline_ns);
    case STEP_STOP:
        return stop(task, deadline_ns);
    case STEP_PUBLISH:
        return publish(task);
    case STEP_RELEASE:
        release(task);
        return 0;
    default:
        return heap_run_at_home(take_heavy, task);
    }
}

/* The state is settled before the last reply goes out, so the client's next question sees it. */
static bool is_over(const struct task *task) {
    if (task->request.operation == OPERATION_SNAPSHOT && task->reached == STEP_PUBLISH)
        return true;
    return task->report.already || task->reached == STEP_RELEASE ||
           task->reached == STEP_TEAR_DOWN || (task->reached == STEP_LOAD && !task->stopped);
}

static void settle(void) {
    LOCK_SCOPE(&process.lock);
    process.operation = 0;
}

int task_step(struct task *task, enum step step, uint64_t timeout_ms) {
    if (!may_follow(task, step))
        return fail(OUTCOME_FAILED, "step %d is out of order", (int)step);
    gate_exempt_thread();
    task->step = step;
    task->phase_start_ns = monotonic_ns();
    int result = take(task, task->phase_start_ns + MIN(timeout_ms, TIMEOUT_MS_MAX) * NS_PER_MS);
    if (step != STEP_STOP && step != STEP_RELEASE)
        task->reached = result < 0 ? STEP_RELEASE : step; /* all that may follow a failure */
    if (task->begun && is_over(task))
        settle();
    return result;
}

static void forget(const struct stored_suspend *suspend) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    if (store_open(suspend->store, STORE_WRITE, &store) < 0 ||
        store_forget(store, suspend->id) < 0 || store_collect(store) < 0)
        say(LEVEL_INFO, "snapshot %s was left in the store: %s", suspend->id, failure_text());
}

void task_end(struct task *task) {
    if (!task->begun)
        return;
    release(task);
    store_writer_free(TAKE(task->writer));
    LOCK_SCOPE(&process.lock);
    process.busy = false;
    process.operation = 0;
}

void task_tidy(struct task *task) {
    if (!task->begun)
        return;
    chunk_list_free(&task->saved);
    snapshot_close(task->snapshot);
    if (task->unneeded.id[0] && access(task->unneeded.store, F_OK) == 0)
        forget(&task->unneeded);
    else if (task->store && task->request.operation != OPERATION_ROLL_BACK)
        (void)store_collect(task->store);
    store_close(task->store);
    heap_trim();
}

void process_describe(struct process_status *ret_status) {
    static const char *const under_way[] = {
        [OPERATION_SNAPSHOT] = "snapshotting",
        [OPERATION_SUSPEND] = "suspending",
        [OPERATION_RESUME] = "resuming",
        [OPERATION_ROLL_BACK] = "restoring",
    };
    struct survey survey;
    if (survey_take(&survey) < 0)
        reasons_add(&survey.reasons, true, "%s", failure_text());
    *ret_status = (struct process_status){.device_bytes = survey.device_bytes,
                                          .pinned_bytes = survey.pinned_bytes,
                                          .launches = gate_launches()};
    memcpy(ret_status->objects, survey.objects, sizeof survey.objects);
    COPY_TEXT(ret_status->reasons, survey.reasons.text);
    COPY_TEXT(ret_status->engine, survey.reasons.text[0] ? "" : "replay");
    COPY_TEXT(ret_status->store, options()->store);

    LOCK_SCOPE(&process.lock);
    const char *settled = process.suspended_in ? "suspended" : "running";
    COPY_TEXT(ret_status->state, process.lost        ? "lost"
                                 : process.operation ? under_way[process.operation]
                                                     : settled);
    COPY_TEXT(ret_status->snapshot, process.latest);
    ret_status->replays = process.replays;
}

void process_disown_in_child(void) {
    is_forked_child = true;
}
