#include "shim/engine/retention.h"

#include "common/base/util.h"
#include "common/store/retention.h"
#include "shim/core/settings.h"
#include "shim/engine/identity.h"

#define PATIENCE_NS (30 * NS_PER_S)

static atomic_uint gc_requests; /* that the one waiting thread has yet to meet */

/* A dump waits until the process has let go of the store. */
static bool is_being_dumped(void) {
    LOCK_SCOPE(&process.lock);
    return process.operation == OPERATION_DUMP;
}

/* Returns how many it has forgotten. */
static int forget_surplus(const struct task *task) {
    /* Its reading may outlast the next snapshots. One turn then does the work of those too. */
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&turn);
    /* If another member of its job has failed, snapctl is about to forget the fresh one. */
    return retention_apply(task->store,
                           (struct retention){settings()->keep, task->request.saving.has_peers,
                                              task->report.info.id, is_being_dumped});
}

static bool has_saved(const struct task *task) {
    if (task->has_failed || !task->report.info.id[0])
        return false;
    if (task->request.operation == OPERATION_SUSPEND)
        return task->reached == STEP_TEAR_DOWN;
    return task->request.operation == OPERATION_SNAPSHOT && task->reached == STEP_PUBLISH;
}

static void complain(int result) {
    if (result < 0 && !is_being_dumped())
        say(LEVEL_WARN, "GPUSNAP_KEEP has freed no space: %s", failure_text());
}

static void let_go(struct store *store) {
    store_close(store);
    process_note_tidy();
}

static void *gc_patiently(void *store) {
    for (unsigned taken = gc_requests; taken;
         taken = atomic_fetch_sub(&gc_requests, taken) - taken) {
        struct gc_options gc_options = {monotonic_ns() + PATIENCE_NS, .gives_up = is_being_dumped};
        complain(store_gc_with(store, &gc_options));
        if (gc_options.met_writer && !is_being_dumped())
            say(LEVEL_WARN, "GPUSNAP_KEEP has freed no space yet, as the store is being written");
    }
    let_go(store);
    return NULL;
}

/* Returns whether another thread has taken the store over. */
static bool collect(const struct task *task) {
    int forgotten = settings()->keep && has_saved(task) ? forget_surplus(task) : 0;
    complain(forgotten);
    if (forgotten <= 0) {
        (void)store_gc(task->store);
        return false;
    }
    struct gc_options gc_options = {0};
    complain(store_gc_with(task->store, &gc_options));
    if (!gc_options.met_writer || atomic_fetch_add(&gc_requests, 1))
        return false;
    if (thread_start_detached("gpusnap-keep", gc_patiently, task->store) == 0)
        return true;
    gc_requests = 0;
    return false;
}

void retention_tidy_up(struct task *task) {
    /* Its part is stray by now only if snapctl has died, and so will not free it. */
    if (task->store && task_is_dump(task) && store_forget_strays(task->store) > 0)
        (void)store_gc(task->store);
    bool has_written =
        task->store && task->request.operation != OPERATION_ROLL_BACK && !task_is_dump(task);
    if (!has_written || !collect(task))
        let_go(task->store);
    task->store = NULL;
}

void retention_at_exit(void) {
    struct stored_suspend *last = &process.last_suspend;
    last->id[0] = 0;
    identity_unlock();
    CLEANUP(store_close_pointed) struct store *store = NULL;
    if (store_open(last->store, STORE_READ, &store) == 0 && store_forget_strays(store) > 0)
        (void)store_gc(store);
}
