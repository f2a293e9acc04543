#include "shim/engine/retention.h"

#include "common/base/util.h"
#include "common/store/retention.h"
#include "shim/core/settings.h"

#define PATIENCE_NS (30 * NS_PER_S)

/* Programs in two containers may well have the same pid and command, so without a tag only these
 * count as this process's own. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t *own_ids;
static size_t own_count, own_capacity;

static atomic_uint gc_requests; /* that the one waiting thread has yet to meet */

static uint64_t number_of(const struct snapshot_info *info) {
    return strtoull(info->id, NULL, 16);
}

static bool is_own(const struct snapshot_info *info) {
    uint64_t number = number_of(info);
    for (size_t i = own_count; i--;)
        if (own_ids[i] == number)
            return true;
    return false;
}

/* snapctl writes the dumps. A suspend replaces its own. */
static bool counts_untagged(const struct snapshot_info *info) {
    return info->kind == SNAPSHOT_PROCESS || is_own(info);
}

/* Returns how many it has forgotten. */
static int forget_surplus(const struct task *task) {
    const struct snapshot_info *fresh = &task->report.info;
    /* If another member of its job has failed, snapctl is about to forget the fresh one. */
    struct retention retention = {settings()->keep,
                                  .floor = task->request.saving.has_peers ? 2 : 1};
    if (fresh->tag[0])
        return retention_apply(task->store, retention, fresh, NULL);
    if (fresh->for_suspend)
        return 0;
    LOCK_SCOPE(&lock);
    TRY(array_reserve(&own_ids, &own_capacity, own_count + 1, sizeof *own_ids));
    own_ids[own_count++] = number_of(fresh);
    return retention_apply(task->store, retention, fresh, counts_untagged);
}

static bool has_saved(const struct task *task) {
    if (task->has_failed || !task->report.info.id[0])
        return false;
    if (task->request.operation == OPERATION_SUSPEND)
        return task->reached == STEP_TEAR_DOWN;
    return task->request.operation == OPERATION_SNAPSHOT && task->reached == STEP_PUBLISH;
}

/* A dump waits until the process has let go of the store. */
static bool is_being_dumped(void) {
    LOCK_SCOPE(&process.lock);
    return process.operation == OPERATION_DUMP;
}

static void complain(int result, const struct gc_options *gc_options) {
    if (result < 0)
        say(LEVEL_WARN, "GPUSNAP_KEEP has freed no space: %s", failure_text());
    else if (gc_options->met_unreadable)
        say(LEVEL_WARN,
            "GPUSNAP_KEEP frees no space while a snapshot is unreadable; `snapctl du` names it");
}

static void let_go(struct store *store) {
    store_close(store);
    process_note_tidy();
}

static void *gc_patiently(void *store) {
    for (unsigned taken = gc_requests; taken;
         taken = atomic_fetch_sub(&gc_requests, taken) - taken) {
        struct gc_options gc_options = {monotonic_ns() + PATIENCE_NS, .gives_up = is_being_dumped};
        complain(store_gc_with(store, &gc_options), &gc_options);
        if (gc_options.met_writer && !is_being_dumped())
            say(LEVEL_WARN, "GPUSNAP_KEEP has freed no space yet, as the store is being written");
    }
    let_go(store);
    return NULL;
}

/* Returns whether another thread has taken the store over. */
static bool collect(const struct task *task) {
    int forgotten = settings()->keep && has_saved(task) ? forget_surplus(task) : 0;
    complain(forgotten, &(struct gc_options){0});
    if (forgotten <= 0) {
        (void)store_gc(task->store);
        return false;
    }
    struct gc_options gc_options = {0};
    complain(store_gc_with(task->store, &gc_options), &gc_options);
    if (!gc_options.met_writer || atomic_fetch_add(&gc_requests, 1))
        return false;
    if (thread_start_detached("gpusnap-keep", gc_patiently, task->store) == 0)
        return true;
    gc_requests = 0;
    return false;
}

void retention_tidy_up(struct task *task) {
    if (task->is_copy) {
        LOCK_SCOPE(&lock);
        own_count = 0;
    }
    bool has_written =
        task->store && task->request.operation != OPERATION_ROLL_BACK && !task_is_dump(task);
    if (!has_written || !collect(task))
        let_go(task->store);
    task->store = NULL;
}
