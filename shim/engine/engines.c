#include "shim/engine/engines.h"

#include "common/base/util.h"
#include "common/pool/eviction.h"
#include "shim/engine/driver_checkpoint.h"
#include "shim/engine/preflight.h"
#include "shim/engine/replay.h"
#include "shim/engine/reread.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/ipc/ipc.h"

#define NO_CHECKPOINT "the driver has no checkpoint calls, which came with release 570"

static const struct {
    const char *name, *limit;
} engines[] = {
    [ENGINE_REPLAY] = {"replay", "the log cannot rebuild"},
    [ENGINE_DRIVER] = {"driver", "the driver's checkpoint cannot carry"},
    [ENGINE_MEMORY] = {"memory", "the memory engine cannot move memory from under"},
};

const char *engine_name(enum engine engine) {
    return engines[engine].name;
}

static bool closes_driver(const struct request *request) {
    return request->closes_driver || request->operation == OPERATION_DUMP;
}

static int check_engine(const struct reasons *reasons, const struct request *request,
                        enum engine engine) {
    const char *verb = request->operation == OPERATION_DUMP ? "dump" : "suspend";
    if (closes_driver(request) && engine == ENGINE_MEMORY)
        return fail(OUTCOME_REFUSED, "cannot %s with the memory engine, which keeps the context",
                    verb);
    if (request->saving.wakes_on_use && (closes_driver(request) || engine == ENGINE_DRIVER))
        return fail(OUTCOME_REFUSED,
                    "cannot wake on use from the driver's checkpoint, whose restore "
                    "fails for good if the GPU is full");
    if ((closes_driver(request) || engine == ENGINE_DRIVER) && !checkpoint_is_possible())
        return fail(OUTCOME_REFUSED, "cannot %s this way: " NO_CHECKPOINT, verb);
    char what[80];
    (void)snprintf(what, sizeof what, "%s, because %s", verb, engines[engine].limit);
    return reasons->against[engine][0] ? reasons_refuse(reasons->against[engine], what) : 0;
}

int engine_choose(const struct reasons *reasons, const struct request *request,
                  enum engine *ret_engine) {
    bool any = !request->engine[0] || strcmp(request->engine, "auto") == 0;
    for (enum engine engine = 0; engine < COUNT_OF(engines); engine++) {
        if (any ? check_engine(reasons, request, engine) == 0
                : strcmp(request->engine, engine_name(engine)) == 0) {
            TRY(check_engine(reasons, request, engine));
            *ret_engine = engine;
            return 0;
        }
    }
    if (!any)
        return fail(OUTCOME_REFUSED, "the process has no engine called %s", request->engine);
    if (!closes_driver(request))
        return reasons_refuse(reasons->against[FEATURE_MEMORY],
                              "suspend, because no engine covers");
    return check_engine(reasons, request, ENGINE_DRIVER);
}

unsigned engines_possible(const struct reasons *reasons) {
    enum engine engine;
    unsigned possible = (unsigned)!reasons->against[FEATURE_SNAPSHOT][0] << FEATURE_SNAPSHOT;
    if (engine_choose(reasons, &(struct request){.operation = OPERATION_DUMP}, &engine) == 0)
        possible |= 1U << FEATURE_DUMP;
    for (engine = 0; engine < COUNT_OF(engines); engine++)
        possible |= (unsigned)(check_engine(reasons, &(struct request){0}, engine) == 0) << engine;
    return possible;
}

int engine_plan(struct task *task, const struct reasons *reasons) {
    if (task->request.operation == OPERATION_SNAPSHOT)
        return preflight_allows_snapshot(reasons);
    TRY(engine_choose(reasons, &task->request, &process.engine));
    process.closes_driver = closes_driver(&task->request) || process.engine == ENGINE_DRIVER;
    COPY_TEXT(task->report.engine, engine_name(process.engine));
    return 0;
}

static int tear_down(void) {
    int result = tear_down_state();
    if (process.engine == ENGINE_REPLAY)
        aliases_guard();
    process.is_half_rebuilt &= result < 0;
    return result;
}

static int give_up(void) {
    if (process.driver_state == CU_PROCESS_STATE_CHECKPOINTED || process.lost)
        return 0;
    if (process.driver_state == CU_PROCESS_STATE_RUNNING)
        TRY(tear_down());
    return process.closes_driver ? checkpoint_take(&process.footprint.checkpoint_bytes) : 0;
}

int engine_give_up(void) {
    /* Outside the operation, its exporters would take it to be running. */
    ipc_set_exports(EXPORTS_ASLEEP, ipc.job);
    return give_up();
}

int engine_end_kept_context(void *unused) {
    (void)unused;
    process.engine = ENGINE_REPLAY;
    int result = give_up();
    LOCK_SCOPE(&process.lock);
    process.keeps_context = false;
    return result;
}

static int take_back(struct task *task, struct snapshot *snapshot) {
    if (process.driver_state != CU_PROCESS_STATE_RUNNING) {
        int result = checkpoint_restore(NULL);
        task_end_phase(task, "driver");
        TRY(result);
    }
    /* A replay passes over each object that exists, though it may not have been finished. */
    if (process.is_half_rebuilt)
        TRY(tear_down());
    int result = replay_state(task, snapshot);
    process.is_half_rebuilt = result < 0;
    return result;
}

/* A resume may yet start over, so its importers go on waiting. */
static void undo_take_back(struct task *task) {
    pthread_mutex_lock(&ipc.lock);
    task->has_offered = ipc.export_state == EXPORTS_TO_JOB && ipc.importer_count;
    pthread_mutex_unlock(&ipc.lock);
    ipc_set_exports(process.suspended ? EXPORTS_LATER : EXPORTS_ASLEEP, task->request.job);
    (void)(process.keeps_context ? engine_end_kept_context(NULL) : give_up());
}

static void await_jobs_turn(struct task *task) {
    uint64_t start_ns = monotonic_ns();
    while (!eviction_job_takes_turn() && !task->progress.cancelled &&
           monotonic_ns() < task->deadline_ns && !process_summary().is_exiting)
        continue;
    task->eviction_wait_ns += monotonic_ns() - start_ns;
}

int engine_take_back(struct task *task, struct snapshot *snapshot) {
    ipc_set_exports(EXPORTS_LATER, task->request.job);
    TRY(exports_check(task->request.job)); /* one that runs would be left with the old memory */
    await_jobs_turn(task);
    int result = take_back(task, snapshot);
    if (result < 0)
        KEEPING_FAILURE(undo_take_back(task));
    else
        reread_note_resumed(snapshot);
    return result;
}
