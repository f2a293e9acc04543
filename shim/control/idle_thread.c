#include "shim/control/idle_thread.h"

#include "common/base/util.h"
#include "shim/arbiter/eviction.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/core/gate.h"
#include "shim/core/idle_futex.h"
#include "shim/core/settings.h"
#include "shim/engine/operation_task.h"
#include "shim/engine/workspaces.h"

#define TICK_NS (20 * NS_PER_MS) /* how closely uses are timed */
#define PATIENCE_NS (100 * NS_PER_MS)
#define TURN_MIN_NS (2 * NS_PER_S)
#define TURN_SWAPS 5 /* so that swapping takes a sixth of a busy member's time at most */
#define THRASH_NS NS_PER_S
#define PAUSE_MIN_NS (50 * NS_PER_MS)
#define WAKE_PAUSE_MAX_NS (2 * NS_PER_S)
#define BUSY_PAUSE_NS (500 * NS_PER_MS)
#define STORE_PAUSE_NS (100 * NS_PER_MS)
#define STORE_ATTEMPTS 50
#define FAILURE_PAUSE_NS (15 * NS_PER_S)
#define FIXED_AFTER_ATTEMPTS 8
#define KEPT_CONTEXT_NS (60 * NS_PER_S) /* unless GPUSNAP_IDLE says */
#define IDLE_STOP_MS 50                 /* an idle program has no work to wait for */

static struct {
    uint64_t used_ns, arrived_ns;
    uint64_t evicted_ns; /* 0 unless that is why it sleeps */
    uint64_t sleep_cost_ns, wake_cost_ns;
    uint64_t patience_ns; /* the gap between uses that makes it idle, in its pool's eyes */
    uint64_t arrivals;
    bool was_present;

    /* Of failed attempts, to sleep or to wake. */
    unsigned attempts, store_attempts;
    uint64_t next_attempt_ns;
    bool is_fixed;
    char complaint[FAILURE_TEXT_MAX];
} idle_thread = {.patience_ns = PATIENCE_NS};

static uint64_t time_until(uint64_t time_ns) {
    uint64_t now = monotonic_ns();
    return time_ns - MIN(now, time_ns);
}

static uint64_t turn_ns(void) {
    return MAX(TURN_MIN_NS, TURN_SWAPS * (idle_thread.sleep_cost_ns + idle_thread.wake_cost_ns));
}

static void publish_presence(void) {
    uint64_t pause_ns = time_until(idle_thread.next_attempt_ns);
    eviction_publish(idle_thread.is_fixed ? MEMBER_FIXED : MEMBER_PRESENT,
                     MAX(time_until(idle_thread.used_ns + idle_thread.patience_ns), pause_ns),
                     MAX(time_until(idle_thread.arrived_ns + turn_ns()), pause_ns));
}

static void publish_absence(void) {
    eviction_publish(process_summary().keeps_context ? MEMBER_CONTEXT_ONLY : MEMBER_AWAY, 0, 0);
}

static void forget_failures(void) {
    idle_thread.attempts = idle_thread.store_attempts = 0;
    idle_thread.next_attempt_ns = 0;
    idle_thread.is_fixed = false;
}

static void pause_for(uint64_t pause_ns) {
    idle_thread.next_attempt_ns = monotonic_ns() + pause_ns;
}

/* The same failure comes again and again, perhaps with other figures, and is told once. */
static void complain(const char *what) {
    const char *text = failure_text();
    if (strncmp(idle_thread.complaint, text, strcspn(text, "0123456789")) != 0 ||
        !*idle_thread.complaint)
        say(LEVEL_WARN, "%s: %s", what, text);
    COPY_TEXT(idle_thread.complaint, text);
}

struct attempt {
    struct task *task;
    uint64_t stop_ms;
};

/* It waits for no other operation. */
static int take_step_to_sleep(void *context, enum step step, uint64_t timeout_ms) {
    const struct attempt *attempt = context;
    if (step == STEP_TEAR_DOWN) /* from here on a use wakes it instead */
        (void)gate_was_used(NULL);
    if (attempt->task->progress.cancelled)
        return STEPS_DONE;
    if (step != STEP_BEGIN)
        timeout_ms = step == STEP_STOP ? attempt->stop_ms : TASK_TIMEOUT_MS;
    return task_step(attempt->task, step, timeout_ms);
}

/* Its deadline has passed, so it tries to stop the program only once. */
static int try_to_sleep(struct task *task, bool insists) {
    /* From here a use calls it off. */
    if (gate_was_used(insists ? NULL : &task->progress.cancelled) && !insists)
        task->progress.cancelled = true;
    uint64_t stop_ms = insists ? steps_stop_slice_ms(MIN(idle_thread.attempts, 4)) : IDLE_STOP_MS;
    struct stepper stepper = {take_step_to_sleep, &(struct attempt){task, stop_ms}, &(uint64_t){0},
                              false};
    int result = steps_run(&stepper, OPERATION_SUSPEND);
    if (task->step != STEP_TEAR_DOWN)
        (void)gate_was_used(NULL);
    return result;
}

static void note_failure_to_sleep(const struct task *task, int result, bool insisted) {
    if (result == -OUTCOME_RETRY && (!task->begun || task->step == STEP_STOP)) {
        idle_thread.attempts += insisted; /* it is only busy, unless it never lets up */
        idle_thread.is_fixed = insisted && idle_thread.attempts >= FIXED_AFTER_ATTEMPTS;
        pause_for(BUSY_PAUSE_NS);
    } else if (task->is_put_off) {
        idle_thread.store_attempts++;
        pause_for(STORE_PAUSE_NS); /* a collection is brief, and meanwhile another may be asked */
    } else {
        complain("it stays awake");
        idle_thread.is_fixed = true;
        pause_for(FAILURE_PAUSE_NS); /* each try may stall the program */
    }
}

static void *tidy_and_free(void *task) {
    task_tidy(task);
    free(task);
    return NULL;
}

/* Collecting the store can take seconds, and a use or its pool may want it at once. */
static void tidy_behind(struct task *task) {
    struct task *copy = malloc(sizeof *copy);
    if (copy &&
        thread_start_detached("gpusnap-tidy", tidy_and_free, memcpy(copy, task, sizeof *copy)) == 0)
        return;
    free(copy);
    task_tidy(task);
}

static void fall_asleep(enum evict_request evict_request) {
    struct task task = {
        .request = {.operation = OPERATION_SUSPEND, .saving.wakes_on_use = true},
        .cause = evict_request ? CAUSE_EVICTION : CAUSE_IDLENESS,
    };
    uint64_t start_ns = monotonic_ns();
    if (start_ns > idle_thread.next_attempt_ns + FAILURE_PAUSE_NS)
        forget_failures();
    task.may_be_put_off = idle_thread.store_attempts < STORE_ATTEMPTS;
    eviction_publish(MEMBER_LEAVING, 0, 0);
    int result = try_to_sleep(&task, evict_request == EVICT_EVEN_IF_BUSY);
    if (task.step > STEP_BEGIN) /* no sooner, or a pool's members could wait in turns for ever */
        idle_thread.store_attempts = 0;
    bool sleeps = task.step == STEP_TEAR_DOWN && process.suspended;
    if (sleeps) {
        publish_absence();
        idle_thread.was_present = false;
        idle_thread.sleep_cost_ns = monotonic_ns() - start_ns;
        idle_thread.evicted_ns = evict_request ? monotonic_ns() : 0;
        *idle_thread.complaint = 0;
        forget_failures();
        say(LEVEL_INFO, "asleep in %.2f s, %s", (double)idle_thread.sleep_cost_ns / NS_PER_S,
            evict_request ? "to make room in its pool" : "being idle");
    } else if (result < 0 && !task.progress.cancelled) {
        note_failure_to_sleep(&task, result, evict_request == EVICT_EVEN_IF_BUSY);
    }
    task_end(&task);
    if (sleeps) {
        tidy_behind(&task);
        return;
    }
    bool is_still_idle = !evict_request && task.is_put_off && !task.progress.cancelled;
    if (!is_still_idle)
        idle_thread.used_ns = monotonic_ns();
    publish_presence();
    task_tidy(&task);
}

static int resume(const struct waker *waker) {
    struct task task = {
        .request.operation = OPERATION_RESUME,
        .cause = CAUSE_USE,
        .wanted_ns = waker->since_ns,
    };
    int result = task_run(&task);
    if (result == 0 && !task.report.already) {
        idle_thread.wake_cost_ns = monotonic_ns() - task.begun_ns - task.eviction_wait_ns;
        say(LEVEL_INFO, "woken by %s, which waited %.2f s, %.2f of them for room", waker->name,
            (double)(monotonic_ns() - waker->since_ns) / NS_PER_S,
            (double)task.eviction_wait_ns / NS_PER_S);
    }
    if (result < 0)
        complain("it cannot wake yet, and its CUDA calls wait");
    task_end(&task);
    task_tidy(&task);
    return result;
}

/* A member that is wanted again so soon was only pausing, so it takes a longer gap from now on. */
static void learn_patience(const struct waker *waker) {
    if (!idle_thread.evicted_ns)
        return;
    bool thrashes = waker->since_ns < idle_thread.evicted_ns + THRASH_NS;
    idle_thread.patience_ns = thrashes ? MIN(2 * idle_thread.patience_ns, turn_ns()) : PATIENCE_NS;
    idle_thread.evicted_ns = 0;
}

static void end_kept_context(void) {
    struct task task = {.request.operation = OPERATION_SUSPEND, .cause = CAUSE_KEPT_CONTEXT};
    if (task_step(&task, STEP_BEGIN, 0) < 0 && task.begun)
        complain("it cannot end its context");
    else if (process_summary().is_suspended && task.begun)
        say(LEVEL_INFO, "it has ended its context too");
    task_end(&task);
    task_tidy(&task);
}

/* How long it has left. */
static uint64_t kept_context_ns(void) {
    uint64_t idle_ns = settings()->idle_ms * NS_PER_MS;
    if (!process_summary().keeps_context)
        return IDLE_FUTEX_NEVER;
    return eviction_request()
               ? 0
               : time_until(idle_thread.used_ns + (idle_ns ? idle_ns : KEPT_CONTEXT_NS));
}

/* Each of these acts, and returns how long nothing needs doing unless its futex is signalled. */
static uint64_t tick_asleep(void) {
    struct waker waker;
    if (idle_thread.was_present)
        forget_failures();
    idle_thread.was_present = false;
    publish_absence();
    uint64_t kept_ns = kept_context_ns();
    if (!kept_ns) {
        end_kept_context();
        return 0;
    }
    if (!gate_is_wanted(&waker))
        return kept_ns;
    if (time_until(idle_thread.next_attempt_ns))
        return MIN(kept_ns, time_until(idle_thread.next_attempt_ns));
    learn_patience(&waker);
    if (!eviction_has_turn())
        return 0;
    int result = resume(&waker);
    uint64_t most_ns = result == -OUTCOME_RETRY ? WAKE_PAUSE_MAX_NS : FAILURE_PAUSE_NS;
    if (result < 0)
        pause_for(MIN(PAUSE_MIN_NS << MIN(idle_thread.attempts, 16), most_ns));
    idle_thread.attempts += result < 0;
    eviction_leave_queue();
    return 0;
}

static uint64_t tick_awake(void) {
    uint64_t idle_ns = settings()->idle_ms * NS_PER_MS, now = monotonic_ns();
    bool has_arrived = !idle_thread.was_present;
    if (has_arrived) {
        idle_thread.was_present = true;
        idle_thread.arrived_ns = now;
        *idle_thread.complaint = 0;
        forget_failures();
    }
    if (!idle_ns && !*settings()->pool)
        return IDLE_FUTEX_NEVER;

    bool was_used = gate_was_used(NULL) || has_arrived;
    bool is_freed = idle_thread.is_fixed && now >= idle_thread.next_attempt_ns;
    if (was_used)
        idle_thread.used_ns = now;
    if (is_freed)
        idle_thread.is_fixed = false;
    if (was_used || is_freed)
        publish_presence();

    enum evict_request evict_request = eviction_request();
    if (evict_request == EVICT_IF_IDLE && now - idle_thread.used_ns < idle_thread.patience_ns / 2) {
        eviction_decline();
        evict_request = EVICT_NONE;
    }
    uint64_t sleep_at_ns = idle_ns ? MAX(idle_thread.used_ns + idle_ns, idle_thread.next_attempt_ns)
                                   : IDLE_FUTEX_NEVER;
    if (evict_request || now >= sleep_at_ns) {
        fall_asleep(evict_request);
        return 0;
    }
    uint64_t next_ns =
        idle_thread.is_fixed ? MIN(sleep_at_ns, idle_thread.next_attempt_ns) : sleep_at_ns;
    if (was_used)
        return *settings()->pool ? TICK_NS : MIN(MAX(idle_ns / 16, TICK_NS), NS_PER_S);
    return next_ns == IDLE_FUTEX_NEVER ? IDLE_FUTEX_NEVER : next_ns - now;
}

/* Another's task signals the futex when it ends. */
static uint64_t tick(void) {
    struct process_summary summary = process_summary();
    if (summary.arrivals != idle_thread.arrivals)
        idle_thread.was_present = false;
    idle_thread.arrivals = summary.arrivals;
    if (summary.is_lost)
        eviction_publish(MEMBER_FIXED, 0, 0);
    if (summary.is_busy)
        eviction_decline();
    if (summary.is_lost || summary.is_busy)
        return IDLE_FUTEX_NEVER;
    return summary.is_suspended ? tick_asleep() : tick_awake();
}

static void *run(void *argument) {
    (void)argument;
    for (;;) {
        struct idle_futex_mark mark = idle_futex_read();
        uint64_t pause_ns = tick();
        if (pause_ns)
            idle_futex_wait(mark, pause_ns);
    }
    return NULL;
}

int idle_thread_start(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool started;
    LOCK_SCOPE(&lock);
    if (!started)
        TRY(thread_start_detached("gpusnap-keeper", run, NULL));
    started = true;
    process_guard_exit();
    return 0;
}

void idle_thread_join_pool(void) {
    if (*settings()->pool && member_table_join(settings()->pool) < 0)
        say(LEVEL_ERROR, "it cannot join the pool '%s': %s", settings()->pool, failure_text());
}

void idle_thread_note_context(struct object *context) {
    if (!context || !*settings()->pool)
        return;
    PRESERVE_THREAD_STATE();
    workspaces_open_early(context);
}
