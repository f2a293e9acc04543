#include "shim/engine/driver_checkpoint.h"

#include <unistd.h>

#include "common/base/host_limits.h"
#include "common/base/util.h"
#include "shim/engine/process_state.h"

#define LOCK_TIMEOUT_MS 10000 /* the GPU is idle, so only an ungated call can hold it up */

_Static_assert(sizeof((struct gpu_moves){0}.pairs[0]) == sizeof(CUcheckpointGpuPair),
               "moves go to the driver as they are");

bool checkpoint_is_possible(void) {
    return driver.cuCheckpointProcessLock && driver.cuCheckpointProcessRestore;
}

static uint64_t resident_bytes(void) {
    char text[128], *rest;
    host_read("/proc/self", "statm", text, sizeof text);
    (void)strtoull(text, &rest, 10);
    return strtoull(rest, NULL, 10) * PAGE_BYTES;
}

/* A failed call can be made again if it has left the driver's state alone. Where the driver will
 * not say, the next try finds out. */
static int fail_in_state(CUprocessState before, int result) {
    CUprocessState state;
    if (driver.cuCheckpointProcessGetState(getpid(), &state) != CUDA_SUCCESS || state == before)
        return result;
    process_lose();
    return fail(OUTCOME_FAILED, "%s; the driver cannot try again, so the process is lost",
                failure_text());
}

static int unlock(void) {
    int result = DRIVER_CALL(cuCheckpointProcessUnlock, getpid(), &(CUcheckpointUnlockArgs){0});
    if (result < 0)
        return fail_in_state(CU_PROCESS_STATE_LOCKED, result);
    process.driver_state = CU_PROCESS_STATE_RUNNING;
    return 0;
}

int checkpoint_take(uint64_t *ret_bytes) {
    uint64_t before = resident_bytes();
    if (process.driver_state == CU_PROCESS_STATE_RUNNING)
        TRY(DRIVER_CALL(cuCheckpointProcessLock, getpid(),
                        &(CUcheckpointLockArgs){.timeoutMs = LOCK_TIMEOUT_MS}));
    process.driver_state = CU_PROCESS_STATE_LOCKED;
    int result =
        DRIVER_CALL(cuCheckpointProcessCheckpoint, getpid(), &(CUcheckpointCheckpointArgs){0});
    if (result < 0) {
        result = fail_in_state(CU_PROCESS_STATE_LOCKED, result);
        if (!process.lost)
            TRY(unlock());
        return result;
    }
    process.driver_state = CU_PROCESS_STATE_CHECKPOINTED;
    uint64_t after = resident_bytes();
    *ret_bytes = after - MIN(before, after);
    return 0;
}

int checkpoint_restore(const struct gpu_moves *moves) {
    CUcheckpointRestoreArgs arguments = {0};
    if (moves && moves->count) {
        arguments.gpuPairs = (CUcheckpointGpuPair *)moves->pairs;
        arguments.gpuPairsCount = MIN(moves->count, CONTROL_GPUS_MAX);
    }
    if (process.driver_state == CU_PROCESS_STATE_CHECKPOINTED) {
        int result = DRIVER_CALL(cuCheckpointProcessRestore, getpid(), &arguments);
        if (result < 0)
            return fail_in_state(CU_PROCESS_STATE_CHECKPOINTED, result);
        process.driver_state = CU_PROCESS_STATE_LOCKED;
    }
    return process.driver_state == CU_PROCESS_STATE_LOCKED ? unlock() : 0;
}
