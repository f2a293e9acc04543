#include "shim/control/trigger_signal.h"

#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/settings/agent_socket.h"
#include "shim/control/helper_requests.h"
#include "shim/control/helper_spawn.h"
#include "shim/control/sigaction.h"
#include "shim/core/settings.h"
#include "shim/engine/operation_task.h"
#include "shim/engine/ranks.h"

static sem_t signalled;
static _Atomic uint64_t signalled_ns;
static atomic_bool started;

static bool dumps(void) {
    return settings()->on_signal == ON_SIGNAL_DUMP || settings()->on_signal == ON_SIGNAL_DUMP_EXIT;
}

/* A launcher with no GPU state of its own has its job dumped too. One that adopts orphans is a
 * supervisor, and no part of a job: it would adopt the snapctl of each process below it. */
static bool start_dump(pid_t sender) {
    static const char stuck[] = "gpusnap: the signalled dump failed: the program is pid 1\n";
    if (started && getpid() == 1) {
        (void)!write(STDERR_FILENO, stuck, sizeof stuck - 1);
        return false;
    }
    return (started || !spawn_adopts_orphans()) && helper_start_signalled_dump(sender);
}

/* Several processes must take their steps together, which is snapctl's work. */
static void start_saving(void) {
    static const char too_early[] = "gpusnap: signalled, but this process has no GPU state yet\n";
    signalled_ns = monotonic_ns();
    if (spawn_has_children() && helper_start_signalled_saving(signalled_ns))
        return;
    if (started)
        (void)sem_post(&signalled);
    else if (settings()->level >= LEVEL_WARN)
        (void)!write(STDERR_FILENO, too_early, sizeof too_early - 1);
}

static bool take_signal(pid_t sender) {
    if (dumps())
        return start_dump(sender) && settings()->on_signal == ON_SIGNAL_DUMP_EXIT;
    start_saving();
    return false;
}

void trigger_install(void) {
    if (!settings()->signal)
        return;
    (void)spawn_prepare(); /* trigger_start() reports a failure that matters */
    signals_intercept(settings()->signal, take_signal, settings()->on_signal == ON_SIGNAL_DUMP_EXIT,
                      started);
}

/* Leaves a job to snapctl, and then sets `already`. */
static int save(struct task *task) {
    struct ranks ranks;
    TRY(ranks_await(&ranks));
    if (ranks.count == 1)
        return task_run(task);
    TRY(spawn_prepare());
    task->report.already = helper_start_signalled_saving(task->request.saving.asked_ns);
    return task->report.already ? 0 : fail(OUTCOME_FAILED, "cannot start snapctl for its job");
}

static void act(void) {
    bool suspend = settings()->on_signal == ON_SIGNAL_SUSPEND;
    struct task task = {.request = {.operation = suspend ? OPERATION_SUSPEND : OPERATION_SNAPSHOT,
                                    .saving.asked_ns = signalled_ns}};
    uint64_t start_ns = monotonic_ns();
    int result = save(&task);
    if (result < 0)
        say(LEVEL_ERROR, "the signalled %s failed: %s", suspend ? "suspend" : "snapshot",
            failure_text());
    else if (!task.report.already)
        say(LEVEL_WARN, "%s",
            saving_text(&task.report.info, monotonic_ns() - start_ns, suspend).text);
    task_end(&task);
    task_tidy(&task);
}

static void *await_signals(void *argument) {
    (void)argument;
    for (;;) {
        if (sem_wait(&signalled) < 0)
            continue;
        if (spawn_has_library(getppid())) /* which may have had the signal too */
            sleep_ns(HELPER_SETTLE_MS * NS_PER_MS);
        while (sem_trywait(&signalled) == 0) /* one snapshot answers a burst */
            continue;
        act();
    }
    return NULL;
}

/* `snapctl run` has judged the host. This adds the driver, and a job that spans hosts. */
static void warn_of_no_dump(void) {
    static struct process_status status; /* too large for some threads' stacks */
    process_describe(&status);
    if (!(status.possible >> FEATURE_DUMP & 1))
        say(LEVEL_WARN, "this job will not be able to dump when it is signalled, because of: %s",
            status.reasons);
}

int trigger_start(void) {
    (void)sem_init(&signalled, 0, 0);
    started = true;
    if (!settings()->signal)
        return 0;
    trigger_install();
    if (dumps() && geteuid() != 0 && !agent_is_set_up())
        return fail(OUTCOME_REFUSED, "without an agent, only root's programs can dump themselves");
    if (dumps())
        warn_of_no_dump();
    return dumps() ? helper_check() : thread_start_detached("gpusnap-signal", await_signals, NULL);
}

bool trigger_has_gpu_state(void) {
    return started;
}

void trigger_stop_in_child(void) {
    started = false;
    helper_reset_in_child();
}
