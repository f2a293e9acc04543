#include "shim/control/trigger.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/control/api.h"
#include "shim/control/options.h"
#include "shim/control/signals.h"
#include "shim/control/spawn.h"

#define TIMEOUT_MS 30000

static sem_t signalled;
static atomic_bool started;
static bool warns;

/* At load, and again at cuInit, by when the program may have put its own in front of ours. */
static struct sigaction displaced[2];
static atomic_int displaced_count;

static bool dumps(void) {
    return options()->on_signal == ON_SIGNAL_DUMP || options()->on_signal == ON_SIGNAL_DUMP_EXIT;
}

/* A launcher with no GPU state of its own has its job dumped too. One that adopts orphans is a
 * supervisor, and no part of a job: it would adopt the snapctl of each process below it. */
static bool start_dump(pid_t sender) {
    static const char stuck[] = "gpusnap: the signalled dump failed: the program is pid 1\n";
    if (started && getpid() == 1) {
        (void)!write(STDERR_FILENO, stuck, sizeof stuck - 1);
        return false;
    }
    return (started || !spawn_adopts_orphans()) && api_start_signalled_dump(sender);
}

static void trigger(void) {
    static const char too_early[] = "gpusnap: signalled, but this process has no GPU state yet\n";
    int program_errno = errno;
    if (dumps())
        (void)start_dump(0);
    else if (started)
        (void)sem_post(&signalled);
    else if (warns)
        (void)!write(STDERR_FILENO, too_early, sizeof too_early - 1);
    errno = program_errno;
}

/* There are two handlers, because the program's own may pass the signal on to our first. */
static void on_signal_first(int signal, siginfo_t *info, void *context) {
    if (displaced_count == 1)
        trigger();
    signals_run_handler(&displaced[0], signal, info, context);
}

static void on_signal_second(int signal, siginfo_t *info, void *context) {
    trigger();
    signals_run_handler(&displaced[1], signal, info, context);
}

bool trigger_is_installed(void) {
    struct sigaction current;
    if (options()->on_signal == ON_SIGNAL_DUMP_EXIT)
        return options()->signal;
    return options()->signal && sigaction(options()->signal, NULL, &current) == 0 &&
           (current.sa_sigaction == on_signal_first || current.sa_sigaction == on_signal_second);
}

static void displace_handler(int signal) {
    int turn = displaced_count;
    if (turn == COUNT_OF(displaced) || trigger_is_installed() ||
        sigaction(signal, NULL, &displaced[turn]) < 0)
        return;
    /* Ignoring is passed on through exec, and a handler is not. */
    if (displaced[turn].sa_handler == SIG_IGN && !started)
        return;
    warns = options()->level >= LEVEL_WARN;

    struct sigaction ours = displaced[turn];
    if (ours.sa_handler == SIG_DFL || ours.sa_handler == SIG_IGN)
        ours.sa_flags = SA_RESTART | SA_ONSTACK;
    ours.sa_flags = (ours.sa_flags | SA_SIGINFO) & ~(int)SA_RESETHAND;
    ours.sa_sigaction = turn == 0 ? on_signal_first : on_signal_second;
    displaced_count++;
    (void)sigaction(signal, &ours, NULL);
}

void trigger_install(void) {
    int signal = options()->signal;
    if (!signal)
        return;
    if (dumps())
        (void)spawn_prepare(); /* trigger_start() reports a failure */
    if (options()->on_signal == ON_SIGNAL_DUMP_EXIT)
        signals_intercept(signal, start_dump, started);
    else
        displace_handler(signal);
}

static int stop_program(struct task *task, uint64_t deadline_ns) {
    for (unsigned attempt = 0;; attempt++) {
        uint64_t now = monotonic_ns(), left_ms = (deadline_ns - MIN(now, deadline_ns)) / NS_PER_MS;
        int result = task_step(task, STEP_STOP, MIN(control_stop_slice_ms(attempt), left_ms));
        if (result != -OUTCOME_RETRY || left_ms == 0)
            return result;
        sleep_ns(CONTROL_STOP_PAUSE_MS * NS_PER_MS);
    }
}

int trigger_save(struct task *task, bool suspend) {
    uint64_t deadline_ns = monotonic_ns() + TIMEOUT_MS * NS_PER_MS;
    task->request.operation = suspend ? OPERATION_SUSPEND : OPERATION_SNAPSHOT;
    TRY(task_step(task, STEP_BEGIN, TIMEOUT_MS));
    if (task->report.already)
        return 0;
    if (suspend) {
        uint64_t start_ns = monotonic_ns();
        TRY(task_step(task, STEP_AHEAD, TIMEOUT_MS));
        deadline_ns += monotonic_ns() - start_ns;
    }
    TRY(stop_program(task, deadline_ns));
    TRY(task_step(task, STEP_SAVE, TIMEOUT_MS));
    TRY(task_step(task, suspend ? STEP_PUBLISH : STEP_RELEASE, TIMEOUT_MS));
    return task_step(task, suspend ? STEP_TEAR_DOWN : STEP_PUBLISH, TIMEOUT_MS);
}

static void act(void) {
    struct task task = {0};
    bool suspend = options()->on_signal == ON_SIGNAL_SUSPEND;
    uint64_t start_ns = monotonic_ns();
    int result = trigger_save(&task, suspend);
    const struct snapshot_info *info = &task.report.info;
    if (result < 0)
        say(LEVEL_ERROR, "the signalled %s failed: %s", suspend ? "suspend" : "snapshot",
            failure_text());
    else
        say(LEVEL_WARN, "snapshot %s: %s on the device, %s changed, %s stored in %.2f s%s%s%s",
            info->id, size_text(info->device_bytes).text, size_text(info->changed_bytes).text,
            size_text(info->stored_bytes).text, (double)(monotonic_ns() - start_ns) / NS_PER_S,
            suspend ? "; suspended" : "", info->reasons[0] ? "; it cannot be replayed: " : "",
            info->reasons);
    task_end(&task);
    task_tidy(&task);
}

static void *await_signals(void *argument) {
    (void)argument;
    for (;;) {
        if (sem_wait(&signalled) < 0)
            continue;
        while (sem_trywait(&signalled) == 0) /* one snapshot answers a burst */
            continue;
        act();
    }
    return NULL;
}

int trigger_start(void) {
    (void)sem_init(&signalled, 0, 0);
    started = true;
    if (!options()->signal)
        return 0;
    trigger_install();
    return dumps() ? api_check_errands()
                   : thread_start_detached("gpusnap-signal", await_signals, NULL);
}

bool trigger_has_gpu_state(void) {
    return started;
}

void trigger_stop_in_child(void) {
    started = false;
    api_reset_in_child();
}
