/* The calls of gpusnap.h. */
#include "common/base/util.h"
#include "common/settings/parse_values.h"
#include "shim/control/api_discard.h"
#include "shim/control/helper_requests.h"
#include "shim/control/helper_spawn.h"
#include "shim/control/trigger_signal.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/core/gate.h"
#include "shim/engine/operation_task.h"
#include "shim/engine/ranks.h"
#include "shim/gpusnap.h"

_Static_assert(SNAPSHOT_ID_SIZE <= GPUSNAP_ID_SIZE, "an id must fit the program's buffer");
_Static_assert((int)GPUSNAP_MISSING == (int)OUTCOME_MISSING, "statuses are outcomes");

static int check_caller(void) {
    if (!trigger_has_gpu_state())
        return fail(OUTCOME_REFUSED, "this process has no GPU state: it has not called cuInit "
                                     "through libgpusnap, or was forked from one that had");
    if (gate_caller.depth > 0 || thread_is_ours)
        return fail(OUTCOME_REFUSED, "gpusnap cannot be called from a CUDA callback");
    return 0;
}

/* An empty one stands for the process's own. */
static int choose_tag(const char *given, char ret_tag[SNAPSHOT_TAG_SIZE]) {
    *ret_tag = '\0';
    return given ? parse_tag(given, ret_tag) : 0;
}

struct call {
    struct task task;
    int result;
    char failure[FAILURE_TEXT_MAX];
};

/* A task must pass a closed gate, which only our own threads do. */
static void *run_task(void *argument) {
    struct call *call = argument;
    call->result = task_run(&call->task);
    COPY_TEXT(call->failure, failure_text());
    task_end(&call->task);
    task_tidy(&call->task);
    return NULL;
}

static int run_alone(enum operation operation, const char *tag, char ret_id[SNAPSHOT_ID_SIZE]) {
    AUTO_FREE struct call *call = calloc(1, sizeof *call);
    if (!call)
        return fail_memory();
    call->task.request.operation = operation;
    COPY_TEXT(call->task.request.tag, tag);
    pthread_t thread;
    TRY(thread_start(&thread, run_task, call));
    pthread_join(thread, NULL);
    if (call->result < 0)
        return fail(-call->result, "%s", call->failure);
    memcpy(ret_id, call->task.report.info.id, SNAPSHOT_ID_SIZE);
    return 0;
}

/* Several processes must take their steps together, which is snapctl's work. */
static int run(enum operation operation, enum helper_kind kind, const char *tag,
               char ret_id[SNAPSHOT_ID_SIZE]) {
    struct ranks ranks;
    TRY(ranks_await(&ranks));
    return ranks.count > 1 ? helper_run(kind, tag, ret_id) : run_alone(operation, tag, ret_id);
}

static int snapshot(const char *given_tag, char *ret_id) {
    char tag[SNAPSHOT_TAG_SIZE], id[SNAPSHOT_ID_SIZE];
    TRY(choose_tag(given_tag, tag));
    TRY(check_caller());
    TRY(run(OPERATION_SNAPSHOT, HELPER_SNAPSHOT, tag, id));
    if (ret_id)
        memcpy(ret_id, id, sizeof id);
    return 0;
}

/* The other ranks of a job wake on use until they have called too. Otherwise one that was still on
 * its way to the call would be parked, and the rest might wait for it before they resume. */
static int suspend(void) {
    TRY(check_caller());
    TRY(run(OPERATION_SUSPEND, HELPER_SUSPEND, "", (char[SNAPSHOT_ID_SIZE]){0}));
    gate_set_wake_on_use(false);
    return 0;
}

/* It takes snapctl to resume the processes below this one, and to undo the driver's checkpoint. */
static int resume(void) {
    char id[SNAPSHOT_ID_SIZE];
    TRY(check_caller());
    if (process_summary().is_checkpointed || (spawn_has_children() && spawn_prepare() == 0))
        return helper_run(HELPER_RESUME, "", id);
    return run(OPERATION_RESUME, HELPER_RESUME, "", id);
}

static int dump(const char *given_tag, unsigned flags, struct gpusnap_dumped *ret_dumped) {
    if (flags & ~GPUSNAP_DUMP_EXIT)
        return fail(OUTCOME_USAGE, "%#x is not a set of flags for gpusnap_dump", flags);
    char tag[SNAPSHOT_TAG_SIZE];
    TRY(choose_tag(given_tag, tag));
    TRY(check_caller());
    struct gpusnap_dumped dumped = {0};
    TRY(helper_run(flags ? HELPER_DUMP_EXIT : HELPER_DUMP, tag, dumped.id));
    dumped.restored = !dumped.id[0];
    if (ret_dumped)
        *ret_dumped = dumped;
    return 0;
}

const char *gpusnap_error(void) {
    return failure_text();
}

int gpusnap_snapshot(const char *tag, char ret_id[GPUSNAP_ID_SIZE]) {
    PRESERVE_THREAD_STATE();
    return -snapshot(tag, ret_id);
}

int gpusnap_suspend(void) {
    PRESERVE_THREAD_STATE();
    return -suspend();
}

int gpusnap_resume(void) {
    PRESERVE_THREAD_STATE();
    return -resume();
}

int gpusnap_discard(void *pointer, size_t size) {
    PRESERVE_THREAD_STATE();
    int result = check_caller();
    return -(result < 0 ? result : discard((uintptr_t)pointer, size));
}

int gpusnap_dump(const char *tag, unsigned flags, struct gpusnap_dumped *ret_dumped) {
    PRESERVE_THREAD_STATE();
    return -dump(tag, flags, ret_dumped);
}

/* The last of several for one key counts, as on a command line. */
const char *gpusnap_value(const char *key) {
    const char *found = NULL;
    for (const char *const *value = gpusnap_values(); key && *value; value++)
        if (strncmp(*value, key, strlen(key)) == 0 && (*value)[strlen(key)] == '=')
            found = *value + strlen(key) + 1;
    return found;
}
