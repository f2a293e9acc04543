#include "shim/engine/process_state.h"

#include "common/base/util.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/engine/engine_thread.h"
#include "shim/engine/engines.h"
#include "shim/engine/preflight.h"
#include "shim/engine/ram_tier.h"
#include "shim/engine/retention.h"
#include "shim/objects/graphs/deferred.h"

#define TURN_POLL_MS 2
#define EXIT_WAKE_MS 20000
#define EXIT_TIDY_MS 2000
#define CONTEXT_BYTES_USUAL GIB /* an H100's takes half of this */

struct process process = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool busy, exiting; /* under the process's lock */
static atomic_bool is_forked_child, turns_others_away;
static atomic_uint untidy_tasks;

uint64_t share_bytes(const struct footprint *footprint, size_t index) {
    const struct gpu_share *share = &footprint->shares[index];
    uint64_t likely = footprint->checkpoint_bytes / 8 * 9 + CONTEXT_BYTES_USUAL / 4;
    return share->region_bytes + MIN(share->other_bytes, MAX(likely, CONTEXT_BYTES_USUAL));
}

uint64_t footprint_bytes(const struct footprint *footprint) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < footprint->count; i++)
        bytes += share_bytes(footprint, i);
    return bytes;
}

static bool try_to_take_turn(enum operation operation) {
    LOCK_SCOPE(&process.lock);
    if (busy || exiting)
        return false;
    bool needs_gpu = operation != OPERATION_SUSPEND && operation != OPERATION_RESUME;
    if (needs_gpu && process.suspended && !process.lost && gate_wakes_on_use()) {
        gate_note_use("an operation that needs it running");
        return false;
    }
    busy = true;
    untidy_tasks++;
    process.operation = operation;
    return true;
}

/* Returns whether the last task has ended. While it is patient, a sleeper is woken first. */
static bool bar_new_tasks(bool is_patient) {
    LOCK_SCOPE(&process.lock);
    if (is_patient && !exiting && !process.lost && (busy || gate_wakes_on_use())) {
        gate_note_use("the program's exit");
        return false;
    }
    exiting = true;
    return !busy;
}

/* The program's own handlers may still need the GPU. But the driver must not shut down under a
 * task, and the runtime's last calls must not wait for a resume that may never come. */
static void on_exit_of_program(void) {
    if (is_forked_child)
        return;
    uint64_t deadline_ns = monotonic_ns() + EXIT_WAKE_MS * NS_PER_MS;
    while (!bar_new_tasks(monotonic_ns() < deadline_ns))
        sleep_ns(TURN_POLL_MS * NS_PER_MS);
    deferred_build_all();
    if (process.suspended || process.locked)
        gate_fail(CUDA_ERROR_DEINITIALIZED);
    if (!process.last_suspend.id[0] || !process.has_slept)
        return;
    deadline_ns = monotonic_ns() + EXIT_TIDY_MS * NS_PER_MS;
    while (untidy_tasks && monotonic_ns() < deadline_ns) /* its wake may still hold the pin */
        sleep_ns(TURN_POLL_MS * NS_PER_MS);
    retention_at_exit();
}

void process_guard_exit(void) {
    (void)atexit(on_exit_of_program); /* anew, to run before any that were added since */
}

int process_take_turn(enum operation operation, uint64_t deadline_ns,
                      const atomic_bool *cancelled) {
    while (!try_to_take_turn(operation)) {
        if (turns_others_away)
            return fail(OUTCOME_RETRY, "the process is being dumped");
        if (monotonic_ns() >= deadline_ns || *cancelled)
            return fail(OUTCOME_RETRY, "timed out: the process %s",
                        gate_wakes_on_use() ? "is asleep, and has not woken"
                                            : "is busy with another operation");
        sleep_ns(TURN_POLL_MS * NS_PER_MS);
    }
    process_guard_exit();
    deferred_pause(true);
    return 0;
}

static int go_on_building(void *argument) {
    (void)argument;
    deferred_pause(false);
    return 0;
}

void process_end_turn(void) {
    if (deferral != DEFERRAL_NONE)
        (void)engine_thread_run(go_on_building, NULL);
    LOCK_SCOPE(&process.lock);
    busy = false;
    process.operation = 0;
}

void process_note_tidy(void) {
    untidy_tasks--;
}

int process_hold_off_dump(void) {
    LOCK_SCOPE(&process.lock);
    if (process.operation == OPERATION_DUMP)
        return fail(OUTCOME_RETRY, "the process is being dumped");
    untidy_tasks++;
    return 0;
}

void process_turn_others_away(bool away) {
    turns_others_away = away;
}

bool process_is_tidy(void) {
    return untidy_tasks == 1;
}

void process_set_locked(bool locked) {
    LOCK_SCOPE(&process.lock);
    process.locked = locked;
}

void process_lose(void) {
    gate_fail(CUDA_ERROR_UNKNOWN);
    LOCK_SCOPE(&process.lock);
    process.lost = true;
}

struct process_summary process_summary(void) {
    LOCK_SCOPE(&process.lock);
    return (struct process_summary){busy || exiting,   exiting,
                                    process.suspended, process.suspended && process.closes_driver,
                                    process.lost,      process.keeps_context,
                                    turns_others_away, process.arrivals};
}

static const char *state_name(void) {
    static const char *const under_way[OPERATION_END] = {
        [OPERATION_SNAPSHOT] = "snapshotting", [OPERATION_SUSPEND] = "suspending",
        [OPERATION_RESUME] = "resuming",       [OPERATION_ROLL_BACK] = "restoring",
        [OPERATION_LOCK] = "locking",          [OPERATION_UNLOCK] = "unlocking",
        [OPERATION_DUMP] = "dumping",
    };
    if (process.lost)
        return "lost";
    if (process.operation)
        return under_way[process.operation];
    if (process.suspended)
        return "suspended";
    return process.locked ? "locked" : "running";
}

void process_describe(struct process_status *ret_status) {
    struct preflight preflight;
    if (preflight_run(&preflight) < 0)
        reasons_add(&preflight.reasons, BLOCKS_ALL, "%s", failure_text());
    *ret_status = (struct process_status){.device_bytes = preflight.device_bytes,
                                          .pinned_bytes = preflight.pinned_bytes,
                                          .ram_bytes = ram_tier_bytes(),
                                          .launches = gate_launches()};
    memcpy(ret_status->objects, preflight.objects, sizeof preflight.objects);
    reasons_list(&preflight.reasons, ret_status->reasons, sizeof ret_status->reasons);
    ret_status->possible = engines_possible(&preflight.reasons);
    enum engine engine;
    if (engine_choose(&preflight.reasons, &(struct request){0}, &engine) == 0)
        COPY_TEXT(ret_status->engine, engine_name(engine));
    COPY_TEXT(ret_status->store, settings()->store);
    COPY_TEXT(ret_status->pool, settings()->pool);
    ret_status->idle_ms = settings()->idle_ms;

    LOCK_SCOPE(&process.lock);
    COPY_TEXT(ret_status->state, state_name());
    COPY_TEXT(ret_status->snapshot, process.latest);
    ret_status->replays = process.replays;
    ret_status->wakes_on_use = process.suspended && gate_wakes_on_use();
}

void process_disown_in_child(void) {
    is_forked_child = true;
}
