#include <fcntl.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/engine/steps.h"

#define LOCK_TIMEOUT_MS 10000 /* the GPU is idle, so only an ungated call can hold it up */

_Static_assert(sizeof((struct gpu_moves){0}.pairs[0]) == sizeof(CUcheckpointGpuPair),
               "moves go to the driver as they are");

bool checkpoint_is_possible(void) {
    return driver.cuCheckpointProcessLock && driver.cuCheckpointProcessRestore;
}

static uint64_t resident_bytes(void) {
    char text[128] = "", *rest;
    AUTO_CLOSE int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    (void)!read(fd, text, sizeof text - 1);
    (void)strtoull(text, &rest, 10);
    return strtoull(rest, NULL, 10) * PAGE_BYTES;
}

static CUprocessState driver_state(void) {
    CUprocessState state = CU_PROCESS_STATE_FAILED;
    (void)driver.cuCheckpointProcessGetState(getpid(), &state);
    return state;
}

static int lose(void) {
    process_lose();
    return fail(OUTCOME_FAILED, "%s; the driver cannot try again, so the process is lost",
                failure_text());
}

static int unlock(void) {
    int result = DRIVER_CALL(cuCheckpointProcessUnlock, getpid(), &(CUcheckpointUnlockArgs){0});
    if (result < 0 && driver_state() == CU_PROCESS_STATE_LOCKED)
        result = DRIVER_CALL(cuCheckpointProcessUnlock, getpid(), &(CUcheckpointUnlockArgs){0});
    return result < 0 ? lose() : 0;
}

int checkpoint_take(uint64_t *ret_bytes) {
    uint64_t before = resident_bytes();
    TRY(DRIVER_CALL(cuCheckpointProcessLock, getpid(),
                    &(CUcheckpointLockArgs){.timeoutMs = LOCK_TIMEOUT_MS}));
    int result =
        DRIVER_CALL(cuCheckpointProcessCheckpoint, getpid(), &(CUcheckpointCheckpointArgs){0});
    if (result < 0) {
        TRY(driver_state() == CU_PROCESS_STATE_LOCKED ? unlock() : lose());
        return result;
    }
    process.checkpointed = true;
    uint64_t after = resident_bytes();
    *ret_bytes = after - MIN(before, after);
    return 0;
}

int checkpoint_restore(const struct gpu_moves *moves) {
    if (!process.checkpointed)
        return 0;
    CUcheckpointRestoreArgs arguments = {0};
    if (moves && moves->count) {
        arguments.gpuPairs = (CUcheckpointGpuPair *)moves->pairs;
        arguments.gpuPairsCount = MIN(moves->count, CONTROL_GPUS_MAX);
    }
    int result = DRIVER_CALL(cuCheckpointProcessRestore, getpid(), &arguments);
    if (result < 0)
        return driver_state() == CU_PROCESS_STATE_CHECKPOINTED ? result : lose();
    process.checkpointed = false;
    return unlock();
}
