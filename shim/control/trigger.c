#include "shim/control/trigger.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/control/options.h"
#include "shim/engine/task.h"

#define TIMEOUT_MS 30000

static sem_t signalled;
static atomic_bool started;
static bool warns;

/* At load, and again at cuInit, by when the program may have put its own in front of ours. */
static struct sigaction displaced[2];
static atomic_int displaced_count;

static void pass_on(const struct sigaction *action, int signal, siginfo_t *info, void *context) {
    if (action->sa_handler == SIG_DFL || action->sa_handler == SIG_IGN)
        return;
    if (action->sa_flags & SA_SIGINFO)
        action->sa_sigaction(signal, info, context);
    else
        action->sa_handler(signal);
}

static void trigger(void) {
    static const char too_early[] = "gpusnap: signalled, but this process has no GPU state yet\n";
    int program_errno = errno;
    if (started)
        (void)sem_post(&signalled);
    else if (warns)
        (void)!write(STDERR_FILENO, too_early, sizeof too_early - 1);
    errno = program_errno;
}

/* There are two handlers, because the program's own may pass the signal on to our first. */
static void on_signal_first(int signal, siginfo_t *info, void *context) {
    if (displaced_count == 1)
        trigger();
    pass_on(&displaced[0], signal, info, context);
}

static void on_signal_second(int signal, siginfo_t *info, void *context) {
    trigger();
    pass_on(&displaced[1], signal, info, context);
}

bool trigger_is_installed(void) {
    struct sigaction current;
    return options()->signal && sigaction(options()->signal, NULL, &current) == 0 &&
           (current.sa_sigaction == on_signal_first || current.sa_sigaction == on_signal_second);
}

void trigger_install(void) {
    int signal = options()->signal, turn = displaced_count;
    if (!signal || turn == COUNT_OF(displaced) || trigger_is_installed() ||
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

static int stop_program(struct task *task, uint64_t deadline_ns) {
    for (unsigned attempt = 0;; attempt++) {
        uint64_t now = monotonic_ns(), left_ms = (deadline_ns - MIN(now, deadline_ns)) / NS_PER_MS;
        int result = task_step(task, STEP_STOP, MIN(control_stop_slice_ms(attempt), left_ms));
        if (result != -OUTCOME_RETRY || left_ms == 0)
            return result;
        sleep_ns(CONTROL_STOP_PAUSE_MS * NS_PER_MS);
    }
}

static int save(struct task *task, bool suspend) {
    uint64_t deadline_ns = monotonic_ns() + TIMEOUT_MS * NS_PER_MS;
    task->request.operation = suspend ? OPERATION_SUSPEND : OPERATION_SNAPSHOT;
    TRY(task_step(task, STEP_BEGIN, TIMEOUT_MS));
    if (task->report.already)
        return 0;
    TRY(stop_program(task, deadline_ns));
    TRY(task_step(task, STEP_SAVE, TIMEOUT_MS));
    TRY(task_step(task, suspend ? STEP_PUBLISH : STEP_RELEASE, TIMEOUT_MS));
    return task_step(task, suspend ? STEP_TEAR_DOWN : STEP_PUBLISH, TIMEOUT_MS);
}

static void act(void) {
    struct task task = {0};
    bool suspend = options()->on_signal == ON_SIGNAL_SUSPEND;
    uint64_t start_ns = monotonic_ns();
    int result = save(&task, suspend);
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
    if (!options()->signal)
        return 0;
    (void)sem_init(&signalled, 0, 0);
    TRY(thread_start_detached("gpusnap-signal", await_signals, NULL));
    started = true;
    trigger_install();
    return 0;
}

void trigger_stop_in_child(void) {
    started = false;
}
