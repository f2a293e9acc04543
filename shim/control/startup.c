/* When the shim comes to life: at load only the signal, and the rest at the first cuInit. */
#include <errno.h>
#include <sys/mman.h>

#include "common/base/util.h"
#include "common/pool/member_table.h"
#include "common/protocol/start_record_file.h"
#include "hooks.h"
#include "shim/control/idle_thread.h"
#include "shim/control/server.h"
#include "shim/control/trigger_signal.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/engine/operation_task.h"
#include "shim/engine/restore_at_start.h"
#include "shim/gpusnap.h"
#include "shim/objects/memory/arena.h"

static atomic_bool started;

const char *gpusnap_version(void) {
    return GPUSNAP_VERSION;
}

static void after_fork_in_child(void) {
    gate_reset_in_child();
    if (!started)
        return;
    /* The driver cannot be used again here, and other threads may have held any of our locks. */
    gate_fail(CUDA_ERROR_NOT_INITIALIZED);
    trigger_stop_in_child();
    server_stop_in_child();
    process_disown_in_child();
    member_table_drop_in_child();
    regions_drop_descriptors_in_child();
    store_drop_inherited();
}

/* A program may close every descriptor. A dump then finds the record through this mapping. */
static void hold_start_record(void) {
    int seals = fcntl(START_RECORD_FD, F_GET_SEALS);
    if (seals > 0 && (seals & START_RECORD_SEALS) == START_RECORD_SEALS)
        (void)mmap(NULL, PAGE_BYTES, PROT_READ, MAP_PRIVATE, START_RECORD_FD, 0);
}

static void prepare(void) {
    hold_start_record();
    trigger_install();
    store_watch_forks();
    (void)pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* Another library's constructor may have called cuInit before this runs. */
__attribute__((constructor)) static void on_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int program_errno = errno;
    (void)pthread_once(&once, prepare);
    errno = program_errno;
}

static int restore_if_asked(void) {
    const char *setting = setting_get(RESTORE_VARIABLE);
    if (!setting)
        return 0;
    int result = restore_into_new_process(setting);
    (void)unsetenv(RESTORE_VARIABLE); /* it is not meant for this program's children */
    return result;
}

static CUresult start(void) {
    on_load();
    started = true;
    settings_report_mistakes();
    int result = restore_if_asked();
    if (result < 0) {
        /* Running on without the memory that it expects could only give wrong results. */
        say(LEVEL_ERROR, "cannot restore the snapshot, so cuInit fails: %s", failure_text());
        gate_fail(CUDA_ERROR_NOT_INITIALIZED);
        return result == -OUTCOME_RETRY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_NOT_INITIALIZED;
    }
    if (server_start() < 0)
        say(LEVEL_ERROR, "snapctl cannot reach this process: %s", failure_text());
    if (trigger_start() < 0)
        say(LEVEL_ERROR, "signals will not be acted on: %s", failure_text());
    if ((settings()->idle_ms || *settings()->pool) && idle_thread_start() < 0)
        say(LEVEL_ERROR, "it will never sleep: %s", failure_text());
    else
        idle_thread_join_pool();
    return CUDA_SUCCESS;
}

CUresult hook_cuInit(unsigned int Flags) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUresult outcome;
    CUresult status = driver.cuInit(Flags);
    if (status != CUDA_SUCCESS)
        return status;
    LOCK_SCOPE(&lock);
    if (!started)
        outcome = start();
    return outcome;
}
