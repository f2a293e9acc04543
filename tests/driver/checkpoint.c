/* The contents of device memory are in the process's private memory all along, so a checkpoint
 * only lets go of what ties the process to its host. */
#include "tests/driver/checkpoint.h"

#include <time.h>
#include <unistd.h>

#include "tests/driver/capacity.h"
#include "tests/driver/gpus.h"
#include "tests/driver/node.h"
#include "tests/driver/queue.h"
#include "tests/driver/region.h"
#include "tests/driver/remote.h"
#include "tests/driver/ticket.h"

static struct node node;
EXPORT void (*simnvml_checkpoint)(bool is_out);

/* A checkpoint covers NVML too. */
static void checkpoint_nvml(bool is_out) {
    if (simnvml_checkpoint)
        simnvml_checkpoint(is_out);
}

static CUprocessState state = CU_PROCESS_STATE_RUNNING;
static bool is_locking;
static unsigned threads_in_calls;
static _Thread_local unsigned call_depth; /* a destructor that a call runs may call in turn */
static pthread_cond_t opened = PTHREAD_COND_INITIALIZER, call_ended = PTHREAD_COND_INITIALIZER;

bool call_begin(void) {
    pthread_mutex_lock(&driver_lock);
    if (call_depth++)
        return true;
    while (is_locking || state != CU_PROCESS_STATE_RUNNING)
        pthread_cond_wait(&opened, &driver_lock);
    threads_in_calls++;
    return true;
}

void call_end(const bool *begun) {
    (void)begun;
    if (!--call_depth && !--threads_in_calls && is_locking)
        pthread_cond_signal(&call_ended);
    pthread_mutex_unlock(&driver_lock);
}

void checkpoint_prepare(void) {
    node_open(&node);
    node_listen();
    remote_listen();
}

static bool become_quiet(unsigned timeout_ms) {
    uint64_t end_ns = monotonic_ns() + (timeout_ms ? timeout_ms : UINT32_MAX) * NS_PER_MS;
    struct timespec deadline = {(time_t)(end_ns / NS_PER_S), (long)(end_ns % NS_PER_S)};
    while (threads_in_calls)
        if (pthread_cond_clockwait(&call_ended, &driver_lock, CLOCK_MONOTONIC, &deadline))
            return false;
    return queues_drain(&deadline);
}

static CUresult lock(unsigned timeout_ms) {
    REQUIRE(state == CU_PROCESS_STATE_RUNNING && !is_locking, ILLEGAL_STATE);
    is_locking = true;
    bool is_quiet = become_quiet(timeout_ms);
    is_locking = false;
    if (!is_quiet) {
        pthread_cond_broadcast(&opened);
        return CUDA_ERROR_NOT_READY;
    }
    state = CU_PROCESS_STATE_LOCKED;
    return CUDA_SUCCESS;
}

static bool is_managed(const struct region *region) {
    return region->kind == REGION_MANAGED;
}

static bool is_mapped_from_host(const struct region *region) {
    return region->maps_host_memory;
}

static CUresult checkpoint(void) {
    REQUIRE(state == CU_PROCESS_STATE_LOCKED, ILLEGAL_STATE);
    REQUIRE(!region_exists(is_managed), NOT_SUPPORTED);
    capacity_leave();
    node_close(&node);
    checkpoint_nvml(true);
    state = CU_PROCESS_STATE_CHECKPOINTED;
    return CUDA_SUCCESS;
}

static CUresult restore(const struct order *order) {
    REQUIRE(state == CU_PROCESS_STATE_CHECKPOINTED, ILLEGAL_STATE);
    REQUIRE(!region_exists(is_mapped_from_host), UNKNOWN);
    CHECK(gpus_move(order->pairs, order->pair_count));
    state = CU_PROCESS_STATE_FAILED;
    REQUIRE(!backing_any_is_shared() && !ipc_object_count, INVALID_VALUE);
    CHECK(capacity_rejoin());
    checkpoint_nvml(false);
    node_open(&node);
    state = CU_PROCESS_STATE_LOCKED;
    return CUDA_SUCCESS;
}

static CUresult unlock(void) {
    REQUIRE(state == CU_PROCESS_STATE_LOCKED, ILLEGAL_STATE);
    state = CU_PROCESS_STATE_RUNNING;
    pthread_cond_broadcast(&opened);
    return CUDA_SUCCESS;
}

static CUresult carry_out(const struct order *order) {
    switch (order->verb) {
    case ORDER_LOCK:
        return lock(order->timeout_ms);
    case ORDER_CHECKPOINT:
        return checkpoint();
    case ORDER_RESTORE:
        return restore(order);
    case ORDER_UNLOCK:
        return unlock();
    default:
        return CUDA_SUCCESS;
    }
}

CUresult checkpoint_obey(const struct order *order, CUprocessState *ret_state) {
    REQUIRE(is_initialised(), NOT_INITIALIZED);
    LOCK_SCOPE(&driver_lock);
    CUresult result = carry_out(order);
    *ret_state = state;
    return result;
}

/* None of these needs cuInit in the caller. */
static CUresult give(const char *call, int pid, struct order order, CUprocessState *ret_state) {
    CHECK(inject_fault(call));
    CUprocessState left;
    CHECK(pid == getpid() ? checkpoint_obey(&order, &left) : remote_give(pid, &order, &left));
    SET_IF_ASKED(ret_state, left);
    return CUDA_SUCCESS;
}

static bool is_zero(const void *bytes, size_t size) {
    static const char zeros[64];
    return memcmp(bytes, zeros, size) == 0;
}

#define IS_ZERO(field) is_zero(&(field), sizeof(field))

CUresult cuCheckpointProcessGetState(int pid, CUprocessState *ret_state) {
    REQUIRE(ret_state, INVALID_VALUE);
    return give(__func__, pid, (struct order){.verb = ORDER_GET_STATE}, ret_state);
}

CUresult cuCheckpointProcessGetRestoreThreadId(int pid, int *ret_tid) {
    REQUIRE(ret_tid, INVALID_VALUE);
    CHECK(inject_fault(__func__));
    return remote_find_thread(pid, ret_tid);
}

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs *arguments) {
    REQUIRE(!arguments || (!arguments->reserved0 && IS_ZERO(arguments->reserved1)), INVALID_VALUE);
    struct order order = {.verb = ORDER_LOCK, .timeout_ms = arguments ? arguments->timeoutMs : 0};
    return give(__func__, pid, order, NULL);
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs *arguments) {
    REQUIRE(!arguments || IS_ZERO(*arguments), INVALID_VALUE);
    return give(__func__, pid, (struct order){.verb = ORDER_CHECKPOINT}, NULL);
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs *arguments) {
    struct order order = {.verb = ORDER_RESTORE};
    if (arguments) {
        order.pair_count = arguments->gpuPairsCount;
        CUcheckpointRestoreArgs rest = *arguments;
        rest.gpuPairs = NULL;
        rest.gpuPairsCount = 0;
        REQUIRE(IS_ZERO(rest) && order.pair_count <= DEVICES_MAX &&
                    (arguments->gpuPairs || !order.pair_count),
                INVALID_VALUE);
        for (unsigned i = 0; i < order.pair_count; i++)
            order.pairs[i] = arguments->gpuPairs[i];
    }
    return give(__func__, pid, order, NULL);
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs *arguments) {
    REQUIRE(!arguments || IS_ZERO(*arguments), INVALID_VALUE);
    return give(__func__, pid, (struct order){.verb = ORDER_UNLOCK}, NULL);
}
