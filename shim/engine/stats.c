#include "shim/engine/stats.h"

#include "common/base/util.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct tally tally;

static bool has_succeeded(const struct task *task) {
    if (task->has_failed || !task_is_over(task))
        return false;
    return task->request.operation != OPERATION_RESUME || !process.suspended;
}

/* The keeper found the program or the store busy after all. */
static bool was_called_off(const struct task *task) {
    return (task->cause == CAUSE_IDLENESS || task->cause == CAUSE_EVICTION) &&
           (task->progress.cancelled || task->step == STEP_STOP || task->is_put_off);
}

static void add_wake(uint64_t wait_ns) {
    static const uint64_t bounds_ms[WAKE_BUCKETS - 1] = WAKE_BOUNDS_MS;
    size_t bucket = 0;
    while (bucket < COUNT_OF(bounds_ms) && wait_ns > bounds_ms[bucket] * NS_PER_MS)
        bucket++;
    tally.wakes[bucket]++;
    tally.wake_ns += wait_ns;
}

void tally_add(const struct task *task) {
    if (task->report.already || task->is_copy || was_called_off(task))
        return;
    enum operation operation = task->request.operation;
    uint64_t now = monotonic_ns();
    LOCK_SCOPE(&lock);
    if (!has_succeeded(task)) {
        tally.operations[operation].failed++;
        return;
    }
    tally.operations[operation].done++;
    tally.operations[operation].total_ns += now - task->begun_ns;
    if (operation == OPERATION_SNAPSHOT || operation == OPERATION_SUSPEND || task_is_dump(task))
        tally.stored_bytes += task->report.info.stored_bytes;
    tally.idle_sleeps += task->cause == CAUSE_IDLENESS;
    tally.evictions += task->cause == CAUSE_EVICTION;
    if (task->cause == CAUSE_USE)
        add_wake(now - task->wanted_ns);
}

void tally_reset(void) {
    LOCK_SCOPE(&lock);
    tally = (struct tally){0};
}

struct tally tally_read(void) {
    LOCK_SCOPE(&lock);
    return tally;
}
