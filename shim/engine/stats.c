#include "shim/engine/stats.h"

#include "common/base/util.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stats stats;

static bool has_succeeded(const struct task *task) {
    if (task->has_failed || !task_is_over(task))
        return false;
    return task->request.operation != OPERATION_RESUME || !process.suspended;
}

/* The idle thread found the program or the store busy after all, or another rank has. */
static bool was_called_off(const struct task *task) {
    if (task->cause != CAUSE_REQUEST && !task->has_failed && !task_is_over(task))
        return true;
    return (task->cause == CAUSE_IDLENESS || task->cause == CAUSE_EVICTION) &&
           (task->progress.cancelled || task->step == STEP_STOP || task->is_put_off);
}

static void add_wake(uint64_t wait_ns) {
    static const uint64_t bounds_ms[WAKE_BUCKETS - 1] = WAKE_BOUNDS_MS;
    size_t bucket = 0;
    while (bucket < COUNT_OF(bounds_ms) && wait_ns > bounds_ms[bucket] * NS_PER_MS)
        bucket++;
    stats.wakes[bucket]++;
    stats.wake_ns += wait_ns;
}

void stats_add(const struct task *task) {
    if (task->report.already || task->is_copy || task->cause == CAUSE_KEPT_CONTEXT ||
        was_called_off(task))
        return;
    enum operation operation = task->request.operation;
    uint64_t now = monotonic_ns();
    LOCK_SCOPE(&lock);
    if (!has_succeeded(task)) {
        stats.operations[operation].failed++;
        return;
    }
    stats.operations[operation].done++;
    stats.operations[operation].total_ns += now - task->begun_ns;
    if (operation == OPERATION_SNAPSHOT || operation == OPERATION_SUSPEND || task_is_dump(task))
        stats.stored_bytes += task->report.info.stored_bytes;
    stats.idle_sleeps += task->cause == CAUSE_IDLENESS;
    stats.evictions += task->cause == CAUSE_EVICTION;
    if (task->cause == CAUSE_USE)
        add_wake(now - task->wanted_ns);
}

void stats_reset(void) {
    LOCK_SCOPE(&lock);
    stats = (struct stats){0};
}

struct stats stats_read(void) {
    LOCK_SCOPE(&lock);
    return stats;
}
