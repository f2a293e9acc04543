/* The side that makes handles and descriptors. */
#include <unistd.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/gate.h"
#include "shim/core/set_aside.h"
#include "shim/objects/ipc/descriptor.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/memory/stream_pool.h"
#include "shim/objects/memory/vmm.h"

_Static_assert(sizeof(struct ipc_handle) <= CU_IPC_HANDLE_SIZE, "ours fits in the driver's handle");

static struct shared *share(struct object *object, uint64_t kind, uint64_t id) {
    struct ipc_handle ipc_handle = {kind, (uint64_t)getpid(), ipc_secret(), id};
    return object->extra ? object->extra : ipc_new(&ipc_handle, object, false);
}

CUresult ipc_export_physical(struct object *physical, int *ret_fd) {
    LOCK_SCOPE(&ipc.lock);
    const struct shared *shared = share(physical, IPC_HANDLE_PHYSICAL, physical->serial);
    return shared ? descriptor_make(&shared->key.ipc_handle, ret_fd) : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Its blocks are shared one by one, so the descriptor names no object. */
CUresult hook_cuMemPoolExportToShareableHandle(void *handle_out, CUmemoryPool pool,
                                               CUmemAllocationHandleType handleType,
                                               unsigned long long flags) {
    if (!handle_out || flags || handleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
        !pool_is(pool, POOL_EXPORTABLE))
        return driver.cuMemPoolExportToShareableHandle(handle_out, to_driver(pool), handleType,
                                                       flags);
    LOCK_SCOPE(&ipc.lock);
    struct ipc_handle nothing = {IPC_HANDLE_PHYSICAL, (uint64_t)getpid(), ipc_secret(), 0};
    return descriptor_make(&nothing, handle_out);
}

CUresult ipc_export(struct object *object, uint64_t id, const CUipcEventHandle *event,
                    char ret_handle[CU_IPC_HANDLE_SIZE]) {
    LOCK_SCOPE(&ipc.lock);
    struct shared *shared = share(object, event ? IPC_HANDLE_EVENT : IPC_HANDLE_MEMORY, id);
    if (!shared)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (event)
        shared->event = *event;
    memset(ret_handle, 0, CU_IPC_HANDLE_SIZE);
    memcpy(ret_handle, &shared->key.ipc_handle, sizeof shared->key.ipc_handle);
    return CUDA_SUCCESS;
}

CUresult hook_cuIpcGetEventHandle(CUipcEventHandle *pHandle, CUevent event) {
    CUresult status = driver.cuIpcGetEventHandle(pHandle, to_driver(event));
    struct object *object = object_find_typed(event, RECORD_EVENT);
    if (status == CUDA_SUCCESS && !object)
        blocker_note(BLOCKER_SHARED_BY_DRIVER, "cuIpcGetEventHandle");
    return status || !object || !pHandle
               ? status
               : ipc_export(object, object->serial, pHandle, pHandle->reserved);
}

/* Some drivers may want a context for this. */
static int export_region_of(const struct object *allocation, struct fd_list *ret_fds) {
    int result = region_export(allocation->source, &ret_fds->fds[0]);
    if (result < 0 && allocation->owner &&
        driver.cuCtxSetCurrent(allocation->owner->real) == CUDA_SUCCESS)
        result = region_export(allocation->source, &ret_fds->fds[0]);
    ret_fds->count = result == 0;
    return result;
}

static int note_importer(pid_t pid) {
    ipc.imports_given++;
    for (size_t i = 0; i < ipc.importer_count; i++)
        if (ipc.importers[i] == pid)
            return 0;
    TRY(array_reserve(&ipc.importers, &ipc.importer_capacity, ipc.importer_count + 1,
                      sizeof *ipc.importers));
    ipc.importers[ipc.importer_count++] = pid;
    return 0;
}

static int check_export_state(const struct ipc_request *asked) {
    bool same_job = asked->job && asked->job == ipc.job;
    if (asked->only_asks)
        return same_job ? 0 : fail(OUTCOME_REFUSED, NOT_STOPPED);
    if (ipc.export_state == EXPORTS_OPEN || (ipc.export_state == EXPORTS_TO_JOB && same_job))
        return 0;
    if (ipc.export_state == EXPORTS_ASLEEP && asked->job)
        return fail(OUTCOME_REFUSED, "it is suspended; resume it first, or both together");
    if (!asked->job)
        gate_note_use("a process that opens its memory");
    return fail(OUTCOME_RETRY, "it is stopped");
}

int ipc_answer_import(const struct ipc_request *asked, struct ipc_info *ret_info,
                      struct fd_list *ret_fds) {
    LOCK_SCOPE(&ipc.lock);
    const struct shared *shared = ipc_find(&asked->ipc_handle, NULL);
    if (!shared)
        return fail(OUTCOME_MISSING, "it has freed what it shared");
    TRY(check_export_state(asked));
    if (asked->only_asks)
        return 0;
    const struct object *object = shared->object;
    int result = note_importer((pid_t)asked->pid);
    memcpy(ret_info->event, &shared->event, sizeof ret_info->event);
    if (result == 0 && object->source) {
        ret_info->flags = object->record.memory.flags;
        ret_info->size = object->record.memory.size;
        ret_info->offset = object->record.handle - object->source->record.handle;
        ret_info->region_size = object->source->record.memory.size;
        result = export_region_of(object, ret_fds);
    }
    return result < 0 ? -OUTCOME_FAILED : 0; /* the importer would wait on OUTCOME_RETRY */
}

/* Forgets it if it holds nothing, or has ended. Any other failure says nothing about that. */
static int ask_importer(size_t index, uint64_t job, bool *any_in_use) {
    pthread_mutex_lock(&ipc.lock);
    struct ipc_request asked = {.ipc_handle.secret = ipc_secret(), .job = job};
    pid_t pid = ipc.importers[index];
    uint64_t imports_given = ipc.imports_given;
    pthread_mutex_unlock(&ipc.lock);
    struct ipc_info answer = {0};
    int result = ipc_ask(pid, STEP_IPC_CHECK, &asked, &answer, NULL);
    if (result < 0 && result != -OUTCOME_MISSING)
        return fail(-result, "it shares GPU memory or events with %s", failure_text());
    *any_in_use |= answer.is_in_use != 0;
    LOCK_SCOPE(&ipc.lock);
    if (!answer.is_held && imports_given == ipc.imports_given)
        ipc.importers[index] = ipc.importers[--ipc.importer_count];
    return 0;
}

/* Asks them all, and returns the first failure. */
static int ask_importers(uint64_t job, bool *ret_any_in_use) {
    static pthread_mutex_t removing_lock = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&removing_lock);
    pthread_mutex_lock(&ipc.lock);
    size_t index = ipc.importer_count;
    pthread_mutex_unlock(&ipc.lock);
    *ret_any_in_use = false;
    int result = 0;
    while (index-- > 0) {
        if (result == 0)
            result = ask_importer(index, job, ret_any_in_use);
        else
            KEEPING_FAILURE((void)ask_importer(index, job, ret_any_in_use));
    }
    return result;
}

int exports_list_importers(struct ranks *ranks) {
    KEEPING_FAILURE((void)ask_importers(0, &(bool){false}));
    LOCK_SCOPE(&ipc.lock);
    for (size_t i = 0; i < ipc.importer_count; i++)
        TRY(ranks_add(ranks, ipc.importers[i]));
    return 0;
}

int exports_check(uint64_t job) {
    return ask_importers(job, &(bool){false});
}

int exports_await_release(uint64_t job) {
    uint64_t deadline_ns = monotonic_ns() + CONTROL_SILENCE_MS * NS_PER_MS;
    for (bool in_use;; sleep_ns(NS_PER_MS)) {
        int result = ask_importers(job, &in_use);
        /* One that cannot be asked may yet let go, if only by ending. */
        if (result == -OUTCOME_REFUSED || (result == 0 && !in_use))
            return result;
        if (monotonic_ns() > deadline_ns)
            return fail(OUTCOME_RETRY,
                        "timed out: another process has not let go of what it opened");
    }
}

int exports_keep_descriptor(struct object *region, int *fd) {
    bool is_needed = false, may_be = false;
    for (const struct object *block = region->dependents; block; block = block->in_source.next) {
        uint64_t types = block->record.memory.flags & (PHYSICAL_EXPORTABLE | PHYSICAL_FABRIC);
        is_needed |= CONTENT_TYPES >> block->record.type & 1 && block->extra;
        may_be |= block->record.type == RECORD_PHYSICAL && types == PHYSICAL_EXPORTABLE &&
                  exports_are_ours(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    }
    bool is_spare = (is_needed || may_be) && descriptor_set_aside(fd);
    return is_needed || is_spare ? region_keep_descriptor(region, fd) : 0;
}

int exports_renew(void) {
    LOCK_SCOPE(&ipc.lock);
    FOR_EACH_SHARED(shared) {
        if (ipc_is_import(shared) || shared->object->source)
            continue;
        TRY(DRIVER_CALL(cuCtxSetCurrent, shared->object->owner->real));
        TRY(DRIVER_CALL(cuIpcGetEventHandle, &shared->event, shared->object->real));
    }
    return 0;
}
