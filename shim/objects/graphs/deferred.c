#include "shim/objects/graphs/deferred.h"

#include "common/base/util.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/core/settings.h"
#include "shim/objects/context/context.h"
#include "shim/objects/graphs/exec.h"
#include "shim/objects/graphs/references.h"
#include "shim/objects/memory/lease.h"

/* On an H100, vLLM's 34,000 nodes and all its code together take 14 KB for each. */
#define NODE_BYTES (16 * KIB)
#define YIELD_NS 50000
/* For the first request, whose calls building would slow. */
#define HEAD_START_NS (50 * NS_PER_MS)

HOT_DATA _Atomic enum deferral deferral;
HOT_DATA atomic_bool execs_are_unchanged;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* held for one build at a time */
static struct object **queue;
static size_t queue_count, queue_next;
static atomic_bool is_paused;
static _Atomic uint64_t switched_ns;
static atomic_uint waiting_calls; /* each for one graph, and so they go first */

static int survey_node(struct node *node, void *bytes) {
    const struct action *actions[] = {node->action, node->change};
    for (size_t i = 0; i < COUNT_OF(actions) && actions[i]; i++) {
        *(uint64_t *)bytes += NODE_BYTES + actions[i]->size;
        references_add_deferred(actions[i]);
    }
    return node->change ? description_visit(node->change->child, survey_node, bytes) : 0;
}

static bool take_lease(struct object *context, uint64_t bytes) {
    uint64_t address, size = round_up(bytes, GRANULE);
    return driver.cuCtxSetCurrent(context->real) == CUDA_SUCCESS &&
           lease_take((CUdevice)context->record.context.device, size, &address) == size;
}

static bool list_and_lease(void) {
    struct {
        struct object *context;
        uint64_t bytes;
    } gpus[DEVICES_MAX] = {0};
    if (objects_by_address(RECORD_BIT(GRAPH_EXEC), &queue, &queue_count) < 0)
        return false;
    for (size_t i = 0; i < queue_count; i++) {
        struct object *context = queue[i]->owner;
        uint64_t device = context->record.context.device;
        gpus[device].context = context;
        gpus[device].bytes += NODE_BYTES;
        if (exec_visit(queue[i], survey_node, &gpus[device].bytes) < 0)
            return false;
    }
    for (size_t device = 0; device < DEVICES_MAX; device++)
        if (gpus[device].context && !take_lease(gpus[device].context, gpus[device].bytes))
            return false;
    return queue_count > 0;
}

static void end_deferral(void) {
    lease_end();
    free(TAKE(queue));
    queue_count = queue_next = 0;
    deferral = DEFERRAL_NONE;
}

bool deferred_start(void) {
    LOCK_SCOPE(&lock);
    execs_are_unchanged = list_and_lease();
    if (!execs_are_unchanged) {
        end_deferral();
        return false;
    }
    for (size_t i = 0; i < queue_count; i++)
        exec_defer(queue[i]);
    deferral = DEFERRAL_LEASED;
    return true;
}

void deferred_cancel(void) {
    LOCK_SCOPE(&lock);
    end_deferral();
    execs_are_unchanged = false;
}

/* The thread may be the program's, with a context and a capture of its own. */
static int build(struct object *exec) {
    if (!exec_is_deferred(exec))
        return 0;
    TRY(DRIVER_CALL(cuCtxPushCurrent_v2, exec->owner->real));
    RELAXED_SCOPE();
    int result = kinds[RECORD_GRAPH_EXEC]->replay(exec);
    if (result == -OUTCOME_RETRY && deferral == DEFERRAL_LEASED) {
        deferral = DEFERRAL_UNLEASED;
        lease_end();
        result = kinds[RECORD_GRAPH_EXEC]->replay(exec);
    }
    (void)driver.cuCtxPopCurrent_v2(&(CUcontext){0});
    return result;
}

static bool build_next(bool heeds_pause) {
    while (waiting_calls)
        sleep_ns(YIELD_NS);
    LOCK_SCOPE(&lock);
    if (!queue || (heeds_pause && is_paused))
        return false;
    if (queue_next == queue_count)
        end_deferral();
    else if (build(queue[queue_next++]) < 0)
        say(LEVEL_INFO, "a graph is left until it is used: %s", failure_text());
    return true;
}

void deferred_build_all(void) {
    PRESERVE_THREAD_STATE();
    while (build_next(false))
        continue;
}

bool deferred_build_in_background(void) {
    while (!is_paused && monotonic_ns() - switched_ns < HEAD_START_NS)
        sleep_ns(NS_PER_MS);
    return build_next(true);
}

void deferred_pause(bool pauses) {
    switched_ns = monotonic_ns();
    is_paused = pauses;
    LOCK_SCOPE(&lock); /* for the build that is under way */
}

void deferred_finish(void) {
    if (execs_are_unchanged) {
        deferred_build_all();
        execs_are_unchanged = false;
    }
}

void deferred_finish_if_using(struct object *object) {
    if (execs_are_unchanged && object && references_are_deferred(object))
        deferred_finish();
}

CUresult deferred_build(CUgraphExec handle) {
    struct object *exec = objects_translated ? object_find_typed(handle, RECORD_GRAPH_EXEC) : NULL;
    if (!exec || !exec_is_deferred(exec))
        return CUDA_SUCCESS;
    PRESERVE_THREAD_STATE();
    waiting_calls++;
    LOCK_SCOPE(&lock);
    waiting_calls--;
    int result = build(exec);
    if (result == 0)
        return CUDA_SUCCESS;
    say(LEVEL_WARN, "cannot rebuild a graph that the program uses: %s", failure_text());
    return result == -OUTCOME_RETRY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
}
