/* Reaches a process through the driver's checkpoint calls. */
#include "tools/cuda-checkpoint/backend.h"
#include "tools/snapctl/gpu/devices.h"

/* In the driver's own words, which scripts match. */
static int check(CUresult status) {
    const char *words = NULL;
    if (status == CUDA_SUCCESS)
        return 0;
    if (driver.cuGetErrorString(status, &words) != CUDA_SUCCESS)
        return fail(OUTCOME_FAILED, "error %d", (int)status);
    return fail(OUTCOME_FAILED, "%s", words);
}

static int start(void) {
    gpus_prepare();
    TRY(driver_open());
    if (!driver.cuCheckpointProcessGetState)
        return fail(OUTCOME_REFUSED, "this driver has no checkpoint calls; they came with 570");
    return check(driver.cuInit(0));
}

static int get_state(pid_t pid, CUprocessState *ret_state) {
    TRY(start());
    return check(driver.cuCheckpointProcessGetState(pid, ret_state));
}

static int restore(const struct options *options) {
    if (options->pair_count)
        TRY(driver_check_moves());
    CUcheckpointRestoreArgs arguments = {
        .gpuPairs = options->pair_count ? (CUcheckpointGpuPair *)options->pairs : NULL,
        .gpuPairsCount = options->pair_count};
    return check(driver.cuCheckpointProcessRestore(options->pid, &arguments));
}

static int act(const struct options *options, enum task action) {
    pid_t pid = options->pid;
    switch (action) {
    case TASK_LOCK:
        return check(driver.cuCheckpointProcessLock(
            pid, &(CUcheckpointLockArgs){.timeoutMs = options->timeout_ms}));
    case TASK_CHECKPOINT:
        return check(driver.cuCheckpointProcessCheckpoint(pid, &(CUcheckpointCheckpointArgs){0}));
    case TASK_RESTORE:
        return restore(options);
    default:
        return check(driver.cuCheckpointProcessUnlock(pid, &(CUcheckpointUnlockArgs){0}));
    }
}

const struct backend through_driver = {get_state, act};

int driver_restore_thread(pid_t pid, pid_t *ret_tid) {
    TRY(start());
    return check(driver.cuCheckpointProcessGetRestoreThreadId(pid, ret_tid));
}
