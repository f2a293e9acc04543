#include "shim/control/idle_thread.h"

#include "common/base/util.h"
#include "common/pool/eviction.h"
#include "common/pool/idle_futex.h"
#include "shim/control/helper_requests.h"
#include "shim/control/helper_spawn.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/engine/ranks.h"
#include "shim/engine/workspaces.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/stream_capture.h"

#define TICK_NS (20 * NS_PER_MS) /* how closely uses are timed */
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
#define LOOK_PAUSE_NS (100 * NS_PER_MS) /* between two looks at a job, by its first rank */
#define OTHERS_LOOK_PAUSE_NS NS_PER_S

static struct {
    /* The thread that takes a rank's steps shares these. */
    _Atomic uint64_t used_ns;    /* by it, or by its job as last seen */
    _Atomic uint64_t evicted_ns; /* 0 unless that is why it sleeps */
    _Atomic uint64_t sleep_cost_ns, wake_cost_ns;
    _Atomic uint64_t patience_ns; /* the gap between uses that makes it idle, in its pool's eyes */
    atomic_bool has_stayed;       /* and its pool has yet to be told */
    atomic_bool has_resisted;     /* its job could not be stopped, though its pool insisted */

    uint64_t arrived_ns, arrivals;
    bool was_present;
    uint64_t next_look_ns; /* at whether its job is idle */
    unsigned rank_count;   /* of the job that waits to wake; 0 until it is known */

    /* Of failed attempts, to sleep or to wake. */
    unsigned attempts, store_attempts;
    uint64_t next_attempt_ns;
    bool is_fixed;
    char complaint[FAILURE_TEXT_MAX];
} idle_thread = {.patience_ns = EVICTION_PATIENCE_NS};

static uint64_t time_until(uint64_t time_ns) {
    uint64_t now = monotonic_ns();
    return time_ns - MIN(now, time_ns);
}

static uint64_t turn_ns(void) {
    return eviction_turn_ns(idle_thread.sleep_cost_ns + idle_thread.wake_cost_ns);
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
    idle_thread.next_attempt_ns = idle_thread.next_look_ns = 0;
    idle_thread.rank_count = 0;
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

static bool was_busy(const struct task *task, int result) {
    return result == -OUTCOME_RETRY && (!task->begun || task->step == STEP_STOP);
}

static void note_busy(bool insisted) {
    idle_thread.attempts += insisted; /* it is only busy, unless it never lets up */
    idle_thread.is_fixed = insisted && idle_thread.attempts >= FIXED_AFTER_ATTEMPTS;
    pause_for(BUSY_PAUSE_NS);
}

static void stay_awake(void) {
    complain("it stays awake");
    idle_thread.is_fixed = true;
    pause_for(FAILURE_PAUSE_NS); /* each try may stall the program */
}

static void note_sleep(const struct task *task) {
    bool is_evicted = task->cause == CAUSE_EVICTION;
    publish_absence();
    idle_thread.sleep_cost_ns = monotonic_ns() - task->begun_ns;
    idle_thread.evicted_ns = is_evicted ? monotonic_ns() : 0;
    say(LEVEL_INFO, "asleep in %.2f s, %s", (double)idle_thread.sleep_cost_ns / NS_PER_S,
        is_evicted ? "to make room in its pool" : "being idle");
}

static void note_failure_to_sleep(const struct task *task, int result, bool insisted) {
    if (was_busy(task, result)) {
        note_busy(insisted);
    } else if (task->is_put_off) {
        idle_thread.store_attempts++;
        pause_for(STORE_PAUSE_NS); /* a collection is brief, and meanwhile another may be asked */
    } else {
        stay_awake();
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
    task.may_be_put_off = idle_thread.store_attempts < STORE_ATTEMPTS;
    eviction_publish(MEMBER_LEAVING, 0, 0);
    int result = try_to_sleep(&task, evict_request == EVICT_EVEN_IF_BUSY);
    if (task.step > STEP_BEGIN) /* no sooner, or a pool's members could wait in turns for ever */
        idle_thread.store_attempts = 0;
    bool sleeps = task.step == STEP_TEAR_DOWN && process.suspended;
    if (sleeps) {
        note_sleep(&task);
        idle_thread.was_present = false;
        *idle_thread.complaint = 0;
        forget_failures();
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

/* snapctl reports no failure if the job was only busy. */
static void put_job_to_sleep(enum evict_request evict_request) {
    static const enum helper_kind helpers[] = {[EVICT_NONE] = HELPER_SLEEP,
                                               [EVICT_IF_IDLE] = HELPER_EVICT,
                                               [EVICT_EVEN_IF_BUSY] = HELPER_EVICT_EVEN_IF_BUSY};
    int result = helper_run_for_idle_thread(helpers[MIN(evict_request, EVICT_EVEN_IF_BUSY)], 0);
    if (process_summary().is_suspended)
        return;
    if (result < 0)
        stay_awake();
    else
        note_busy(false);
    eviction_decline();
    idle_thread.has_stayed = true;
}

/* A member that is wanted again so soon was only pausing, so it takes a longer gap from now on. */
static void learn_patience(uint64_t wanted_ns) {
    if (!idle_thread.evicted_ns)
        return;
    bool thrashes = wanted_ns < idle_thread.evicted_ns + THRASH_NS;
    idle_thread.patience_ns =
        thrashes ? MIN(2 * idle_thread.patience_ns, turn_ns()) : EVICTION_PATIENCE_NS;
    idle_thread.evicted_ns = 0;
}

static void note_wake(const struct task *task, const char *waker_name) {
    learn_patience(task->wanted_ns);
    idle_thread.wake_cost_ns = monotonic_ns() - task->begun_ns - task->eviction_wait_ns;
    say(LEVEL_INFO, "woken by %s, which waited %.2f s, %.2f of them for room", waker_name,
        (double)(monotonic_ns() - task->wanted_ns) / NS_PER_S,
        (double)task->eviction_wait_ns / NS_PER_S);
}

static int take_rank_step_to_wake(struct task *task, enum step step, uint64_t timeout_ms) {
    struct waker waker;
    bool is_wanted = gate_is_wanted(&waker), was_loaded = task->stopped;
    task->wanted_ns = MIN(task->request.saving.asked_ns, monotonic_ns());
    /* Its turn for memory may be slow to come. */
    TRY(task_step(task, step, step == STEP_LOAD ? UINT64_MAX : timeout_ms));
    if (step == STEP_RELEASE && was_loaded)
        note_wake(task, is_wanted ? waker.name : "a use in its job");
    return 0;
}

/* As in try_to_sleep(), a use calls it off. A failure in one rank ends it in all. */
static int take_rank_step_to_sleep(struct task *task, enum step step, uint64_t timeout_ms) {
    atomic_bool *cancelled = &task->progress.cancelled;
    bool insists = task->request.saving.insists;
    if (step == STEP_TEAR_DOWN) { /* the others go ahead, so a use now wakes the job instead */
        (void)gate_was_used(NULL);
        *cancelled = false;
    }
    int result = task_step(task, step, step == STEP_STOP && !insists ? IDLE_STOP_MS : timeout_ms);
    task->report.is_busy = was_busy(task, result);
    if (step == STEP_BEGIN && result == 0 && !task->report.already) {
        eviction_publish(MEMBER_LEAVING, 0, 0);
        /* Several ranks may have asked, and the job may have slept and woken since. */
        if (task->request.saving.asked_ns < process.arrived_ns ||
            (!insists && gate_was_used(cancelled)))
            *cancelled = true;
    }
    if (step == STEP_TEAR_DOWN && process.suspended)
        note_sleep(task);
    if (step == STEP_STOP && result == -OUTCOME_RETRY && !insists)
        *cancelled = true;
    if (!*cancelled || step == STEP_TEAR_DOWN)
        return result;
    task->report.is_busy = true;
    return fail(OUTCOME_REFUSED, "it is in use"); /* a STOP that stalls would be tried again */
}

int idle_thread_take_rank_step(struct task *task, enum step step, uint64_t timeout_ms) {
    return task->cause == CAUSE_USE ? take_rank_step_to_wake(task, step, timeout_ms)
                                    : take_rank_step_to_sleep(task, step, timeout_ms);
}

void idle_thread_end_rank_task(struct task *task) {
    if (!task->begun || (task->cause != CAUSE_IDLENESS && task->cause != CAUSE_EVICTION) ||
        process.suspended)
        return;
    (void)gate_was_used(NULL);
    idle_thread.used_ns = monotonic_ns();
    idle_thread.has_resisted =
        task->request.saving.insists && (task->step == STEP_STOP || task->step == STEP_RELEASE);
    idle_thread.has_stayed = true;
}

uint64_t idle_thread_used_ns(void) {
    return settings()->idle_ms || *settings()->pool ? idle_thread.used_ns : monotonic_ns();
}

static int wake_alone(const struct waker *waker) {
    struct task task = {
        .request.operation = OPERATION_RESUME,
        .cause = CAUSE_USE,
        .wanted_ns = waker->since_ns,
    };
    int result = task_run(&task);
    if (result == 0 && !task.report.already)
        note_wake(&task, waker->name);
    KEEPING_FAILURE(task_end(&task); task_tidy(&task));
    return result;
}

/* Returns 1 while it waits in the queue. */
static int wake(const struct waker *waker) {
    struct ranks ranks;
    if (!idle_thread.rank_count) {
        TRY(ranks_find(&ranks));
        idle_thread.rank_count = ranks.count;
    }
    if (!eviction_has_turn())
        return 1;
    return idle_thread.rank_count > 1 ? helper_run_for_idle_thread(HELPER_WAKE, waker->since_ns)
                                      : wake_alone(waker);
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
    int result = wake(&waker);
    if (result > 0)
        return 0;
    idle_thread.rank_count = 0;
    if (result < 0)
        complain("it cannot wake yet, and its CUDA calls wait");
    uint64_t most_ns = result == -OUTCOME_RETRY ? WAKE_PAUSE_MAX_NS : FAILURE_PAUSE_NS;
    if (result < 0)
        pause_for(MIN(PAUSE_MIN_NS << MIN(idle_thread.attempts, 16), most_ns));
    idle_thread.attempts += result < 0;
    eviction_leave_queue();
    return 0;
}

static uint64_t sleep_time_ns(void) {
    uint64_t idle_ns = settings()->idle_ms * NS_PER_MS;
    uint64_t earliest_ns = MAX(idle_thread.next_attempt_ns, idle_thread.next_look_ns);
    return idle_ns ? MAX(idle_thread.used_ns + idle_ns, earliest_ns) : IDLE_FUTEX_NEVER;
}

/* Declines a request that comes too soon after a use. */
static enum evict_request weigh_request(void) {
    enum evict_request evict_request = eviction_request();
    if (evict_request != EVICT_IF_IDLE ||
        !time_until(idle_thread.used_ns + idle_thread.patience_ns / 2))
        return evict_request;
    eviction_decline();
    return EVICT_NONE;
}

/* A job is as idle as its busiest rank. All find that at once, so only the first acts on it. */
static void consider_job(const struct ranks *ranks) {
    bool is_first = true;
    for (uint32_t i = 1; i < ranks->count; i++)
        is_first &= ranks->pids[0] < ranks->pids[i];
    uint64_t now = monotonic_ns();
    idle_thread.used_ns = MAX(idle_thread.used_ns, MIN(ranks->used_ns, now));
    enum evict_request evict_request = weigh_request();
    if (evict_request || (is_first && now >= sleep_time_ns()))
        put_job_to_sleep(evict_request);
    idle_thread.next_look_ns = now + (is_first ? LOOK_PAUSE_NS : OTHERS_LOOK_PAUSE_NS);
}

static void consider_sleep(enum evict_request evict_request) {
    struct ranks ranks;
    if (monotonic_ns() > idle_thread.next_attempt_ns + FAILURE_PAUSE_NS)
        forget_failures();
    if (ranks_find(&ranks) < 0) {
        note_busy(true); /* a rank may be ending */
        if (idle_thread.is_fixed)
            stay_awake();
        eviction_decline();
        idle_thread.has_stayed = true;
    } else if (ranks.count > 1) {
        consider_job(&ranks);
    } else {
        fall_asleep(evict_request);
    }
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
    /* Every rank counts it, or the pool would go on asking them in turn for ever. */
    if (atomic_exchange(&idle_thread.has_resisted, false) && !idle_thread.is_fixed)
        note_busy(true);
    if (atomic_exchange(&idle_thread.has_stayed, false) || was_used || is_freed)
        publish_presence();

    enum evict_request evict_request = weigh_request();
    uint64_t sleep_at_ns = sleep_time_ns();
    if (evict_request || now >= sleep_at_ns) {
        consider_sleep(evict_request);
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
    (void)spawn_prepare(); /* only a job needs it, and is told then */
    LOCK_SCOPE(&lock);
    if (!started)
        TRY(thread_start_detached("gpusnap-keeper", run, NULL));
    started = true;
    process_guard_exit();
    return 0;
}

void idle_thread_join_pool(void) {
    static const struct member_program program = {&context_devices, &captures_open_count,
                                                  gate_wakes_on_use};
    if (*settings()->pool && member_table_join(settings()->pool, &program) < 0)
        say(LEVEL_ERROR, "it cannot join the pool '%s': %s", settings()->pool, failure_text());
}

void idle_thread_note_context(struct object *context) {
    if (!context || !*settings()->pool)
        return;
    PRESERVE_THREAD_STATE();
    workspaces_open_early(context);
}
