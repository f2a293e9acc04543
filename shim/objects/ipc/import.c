/* The side that opens handles and descriptors. */
#include <unistd.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/objects/context/context.h"
#include "shim/objects/ipc/descriptor.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/memory/host_vmm.h"
#include "shim/objects/memory/stream_pool.h"
#include "shim/objects/memory/vmm.h"

#define POLL_MS 2

/* One at a time, so that memory that is opened twice is mapped once. */
static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER;

static struct ipc_handle unpack_handle(const char handle[CU_IPC_HANDLE_SIZE]) {
    struct ipc_handle ipc_handle;
    memcpy(&ipc_handle, handle, sizeof ipc_handle);
    return ipc_handle;
}

static int ask_exporter(const struct ipc_handle *ipc_handle, uint64_t job,
                        struct ipc_info *ret_info, struct fd_list *ret_fds) {
    struct ipc_request asked = {.ipc_handle = *ipc_handle, .pid = (uint64_t)getpid(), .job = job};
    TRY(ipc_ask((pid_t)ipc_handle->pid, STEP_IPC_IMPORT, &asked, ret_info, ret_fds));
    if (ipc_handle->kind != IPC_HANDLE_EVENT && !ret_fds->count)
        return fail(OUTCOME_FAILED, "this process has no descriptor to spare");
    return 0;
}

static int open_event(const struct ipc_info *info, CUevent *ret_real) {
    CUipcEventHandle handle;
    memcpy(&handle, info->event, sizeof handle);
    return DRIVER_CALL(cuIpcOpenEventHandle, ret_real, handle);
}

static int take_event(struct object *context, const struct ipc_info *info,
                      struct object **ret_event) {
    struct object draft = {
        .record = {.type = RECORD_EVENT,
                   .event.flags = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING},
        .owner = context};
    TRY(open_event(info, (CUevent *)&draft.real));
    *ret_event = object_add(&draft);
    return *ret_event ? 0 : fail_memory();
}

static int take_memory(struct object *context, const struct ipc_info *info, int fd,
                       struct object **ret_allocation) {
    CUmemGenericAllocationHandle memory;
    struct object *region = NULL;
    TRY(arena_open() ? 0 : fail(OUTCOME_FAILED, "the arena could not be reserved"));
    TRY(memory_import(fd, &memory));
    CUresult status =
        region_create((CUdevice)context->record.context.device, info->region_size, memory, &region);
    (void)driver.cuMemRelease(memory);
    TRY(driver_check(status, "mapping it"));
    *ret_allocation = allocation_import(context, region, info->offset, info->size);
    return *ret_allocation ? 0 : fail_memory();
}

static int take(uint64_t kind, struct object *context, const struct ipc_info *info, int fd,
                struct object **ret_object) {
    if (kind == IPC_HANDLE_PHYSICAL)
        return physical_import(fd, info->flags, ret_object);
    return kind == IPC_HANDLE_MEMORY ? take_memory(context, info, fd, ret_object)
                                     : take_event(context, info, ret_object);
}

/* Gives the handle or the address if it is open already, and otherwise tells ipc_answer_check() of
 * it. */
static void *reopen(const struct ipc_handle *ipc_handle, const struct object *context) {
    LOCK_SCOPE(&ipc.lock);
    struct shared *shared =
        ipc_handle->kind == IPC_HANDLE_MEMORY ? ipc_find(ipc_handle, context) : NULL;
    ipc.awaited = shared ? 0 : ipc_handle->secret;
    if (shared)
        shared->opens++;
    return shared ? object_handle(shared->object) : NULL;
}

/* Sets *ret_waits if the exporter cannot answer yet. */
static int try_to_open(const struct ipc_handle *ipc_handle, struct object *context,
                       void **ret_opened, bool *ret_waits) {
    LOCK_SCOPE(&opening_lock);
    if ((*ret_opened = reopen(ipc_handle, context)))
        return 0;
    CLEANUP(fd_list_close) struct fd_list received = {0};
    struct ipc_info info;
    struct object *object = NULL;
    int result = ask_exporter(ipc_handle, 0, &info, &received);
    *ret_waits = result == -OUTCOME_RETRY;
    if (result == 0)
        result = take(ipc_handle->kind, context, &info, received.fds[0], &object);
    *ret_opened = object ? object_handle(object) : NULL;
    pthread_mutex_lock(&ipc.lock);
    if (object && !ipc_new(ipc_handle, object, true))
        blocker_note(BLOCKER_NO_MEMORY, "a loan");
    ipc.awaited = 0;
    pthread_mutex_unlock(&ipc.lock);
    return result;
}

static CUresult open_ipc_handle(const struct ipc_handle *ipc_handle, void **ret_opened) {
    if (!ret_opened)
        return CUDA_ERROR_INVALID_VALUE;
    for (;;) {
        struct object *context = context_current();
        bool waits = false;
        if (ipc_handle->kind != IPC_HANDLE_PHYSICAL &&
            (!context || ipc_handle->pid == (uint64_t)getpid()))
            return CUDA_ERROR_INVALID_CONTEXT;
        if (try_to_open(ipc_handle, context, ret_opened, &waits) == 0)
            return CUDA_SUCCESS;
        if (!waits) {
            say(LEVEL_WARN, "cannot open what another process has shared: %s", failure_text());
            return CUDA_ERROR_INVALID_HANDLE;
        }
        /* Outside the gate, because this process may be about to stop with the exporter. */
        gate_leave();
        sleep_ns(POLL_MS * NS_PER_MS);
        CUresult status = gate_enter_again();
        if (status != CUDA_SUCCESS)
            return status;
    }
}

static CUresult open_memory(CUresult (*call)(CUdeviceptr *, CUipcMemHandle, unsigned),
                            CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    struct ipc_handle ipc_handle = unpack_handle(handle.reserved);
    if (ipc_handle.kind == IPC_HANDLE_MEMORY)
        return flags & ~(unsigned)CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
                   ? CUDA_ERROR_INVALID_VALUE
                   : open_ipc_handle(&ipc_handle, (void **)address);
    CUresult status = call(address, handle, flags);
    if (status == CUDA_SUCCESS)
        blocker_add(BLOCKER_IMPORTED, *address, "cuIpcOpenMemHandle");
    return status;
}

CUresult hook_cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned int Flags) {
    return open_memory(driver.cuIpcOpenMemHandle, pdptr, handle, Flags);
}

CUresult hook_cuIpcOpenMemHandle_v2(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned int Flags) {
    return open_memory(driver.cuIpcOpenMemHandle_v2, pdptr, handle, Flags);
}

static int descriptor_in(void *handle, CUmemAllocationHandleType type) {
    return type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ? (int)(intptr_t)handle : -1;
}

static struct object *own_export(const struct ipc_handle *ipc_handle) {
    LOCK_SCOPE(&ipc.lock);
    const struct shared *shared = ipc_find(ipc_handle, NULL);
    return shared ? shared->object : NULL;
}

CUresult hook_cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                             CUmemAllocationHandleType shHandleType) {
    struct ipc_handle ipc_handle;
    int fd = descriptor_in(osHandle, shHandleType);
    if (handle && host_vmm_import(fd, handle))
        return CUDA_SUCCESS;
    if (!handle || !descriptor_read(fd, &ipc_handle)) {
        CUresult status = driver.cuMemImportFromShareableHandle(handle, osHandle, shHandleType);
        if (status == CUDA_SUCCESS && handle)
            blocker_add(BLOCKER_VMM_HANDLE, *handle, "cuMemImportFromShareableHandle");
        return status;
    }
    struct object *own = own_export(&ipc_handle);
    if (own) {
        *handle = physical_retain(own);
        return CUDA_SUCCESS;
    }
    CUresult status = open_ipc_handle(&ipc_handle, (void **)handle);
    const struct object *physical = status ? NULL : physical_find(*handle);
    LOCK_SCOPE(&ipc.lock);
    if (physical && physical->extra)
        descriptor_hold(fd, &ipc_handle, physical->serial);
    return status;
}

CUresult hook_cuMemPoolImportFromShareableHandle(CUmemoryPool *pool_out, void *handle,
                                                 CUmemAllocationHandleType handleType,
                                                 unsigned long long flags) {
    if (pool_out && !flags &&
        descriptor_read(descriptor_in(handle, handleType), &(struct ipc_handle){0}))
        return pool_create_imported(pool_out);
    CUresult status =
        driver.cuMemPoolImportFromShareableHandle(pool_out, handle, handleType, flags);
    if (status == CUDA_SUCCESS && pool_out)
        blocker_add(BLOCKER_POOL, (uintptr_t)(*pool_out = to_program(*pool_out)),
                    "cuMemPoolImportFromShareableHandle");
    return status;
}

CUresult hook_cuMemPoolImportPointer(CUdeviceptr *ptr_out, CUmemoryPool pool,
                                     CUmemPoolPtrExportData *shareData) {
    if (shareData && pool_is(pool, POOL_IMPORTED)) {
        struct ipc_handle ipc_handle = unpack_handle((const char *)shareData->reserved);
        return ipc_handle.kind == IPC_HANDLE_MEMORY ? open_ipc_handle(&ipc_handle, (void **)ptr_out)
                                                    : CUDA_ERROR_INVALID_VALUE;
    }
    CUresult status = driver.cuMemPoolImportPointer(ptr_out, to_driver(pool), shareData);
    if (status == CUDA_SUCCESS && ptr_out)
        blocker_add(BLOCKER_POOL_BLOCK, *ptr_out, "cuMemPoolImportPointer");
    return status;
}

CUresult hook_cuIpcOpenEventHandle(CUevent *phEvent, CUipcEventHandle handle) {
    struct ipc_handle ipc_handle = unpack_handle(handle.reserved);
    if (ipc_handle.kind == IPC_HANDLE_EVENT)
        return open_ipc_handle(&ipc_handle, (void **)phEvent);
    CUresult status = driver.cuIpcOpenEventHandle(phEvent, handle);
    if (status == CUDA_SUCCESS) {
        blocker_note(BLOCKER_SHARED_BY_DRIVER, "cuIpcOpenEventHandle");
        *phEvent = to_program(*phEvent);
    }
    return status;
}

/* Like a free, the last close waits for queued work. */
CUresult hook_cuIpcCloseMemHandle(CUdeviceptr dptr) {
    if (!arena_holds(dptr))
        return driver.cuIpcCloseMemHandle(dptr);
    struct object *allocation = allocation_at(dptr);
    struct shared *shared = allocation ? allocation->extra : NULL;
    if (allocation && !shared && allocation->source->torn_down) /* its exporter has ended */
        return object_destroyed(allocation, CUDA_SUCCESS);
    if (!shared || !ipc_is_import(shared))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult status = shared->opens == 1 ? context_wait(allocation->owner, 0) : CUDA_SUCCESS;
    LOCK_SCOPE(&opening_lock);
    if (--shared->opens == 0 && status != CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        object_remove(allocation);
    return status == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? CUDA_SUCCESS : status;
}

int ipc_answer_check(const struct ipc_request *asked, struct ipc_info *ret_info) {
    LOCK_SCOPE(&ipc.lock);
    ret_info->is_held = ipc.awaited == asked->ipc_handle.secret;
    FOR_EACH_SHARED(shared)
        ret_info->is_held |=
            ipc_is_import(shared) && shared->key.ipc_handle.secret == asked->ipc_handle.secret;
    ret_info->is_in_use = ret_info->is_held && !ipc.imports_are_down;
    if (!ret_info->is_in_use || (asked->job && asked->job == ipc.job))
        return 0;
    return fail(OUTCOME_REFUSED, NOT_STOPPED);
}

/* The gate is closed, so only this thread adds or ends shared objects. */

static bool is_torn_down(const struct object *object) {
    return object->source ? object->source->torn_down : object->torn_down;
}

/* An event that its exporter has destroyed will never be recorded there again, so any event will
 * do. Memory that ended with a suspended exporter stays unmapped, so that a use of it faults. */
static bool ends_with(struct shared *shared, int result) {
    static pid_t warned;
    struct object *object = shared->object;
    pid_t exporter = (pid_t)shared->key.ipc_handle.pid;
    bool is_memory = object->record.type != RECORD_EVENT;
    if (result != -OUTCOME_MISSING ||
        (is_memory && !(is_torn_down(object) && pid_has_ended(exporter))))
        return false;
    if (is_memory && warned != exporter)
        say(LEVEL_WARN, "process %d has ended, and the GPU memory that it shared is gone",
            exporter);
    warned = is_memory ? exporter : warned;
    ipc_forget(object);
    free(atomic_exchange(&object->extra, NULL));
    return true;
}

int imports_check(uint64_t job) {
    for (struct shared *shared = ipc.all, *next; shared; shared = next) {
        struct ipc_request asked = {
            .ipc_handle = shared->key.ipc_handle, .job = job, .only_asks = true};
        struct ipc_info info;
        next = shared->hh.next;
        int result = ipc_is_import(shared) ? ipc_ask((pid_t)asked.ipc_handle.pid, STEP_IPC_IMPORT,
                                                     &asked, &info, NULL)
                                           : 0;
        if (result < 0 && !ends_with(shared, result))
            return fail(OUTCOME_REFUSED,
                        "it has opened GPU memory or an event of another's, and %s",
                        failure_text());
    }
    return 0;
}

static void mark_imports(bool are_down) {
    LOCK_SCOPE(&ipc.lock);
    ipc.imports_are_down = are_down;
}

int imports_tear_down(void) {
    FOR_EACH_SHARED(shared) {
        struct object *object = shared->object;
        if (ipc_is_import(shared) && object->record.type == RECORD_PHYSICAL)
            TRY(physical_tear_down(object));
        else if (ipc_is_import(shared) && object->source && !object->source->torn_down)
            TRY(region_tear_down(object->source));
    }
    mark_imports(true);
    return 0;
}

/* The exporter may have made its event again, whatever engine this process used. */
static int renew(struct shared *shared, uint64_t job, uint64_t until_ns,
                 const atomic_bool *cancelled) {
    CLEANUP(fd_list_close) struct fd_list received = {0};
    struct object *object = shared->object;
    struct ipc_info info;
    for (int result; (result = ask_exporter(&shared->key.ipc_handle, job, &info, &received)) < 0;) {
        if (ends_with(shared, result))
            return 0;
        if (*cancelled || (result != -OUTCOME_RETRY && monotonic_ns() >= until_ns))
            return fail(OUTCOME_REFUSED, "cannot open what it had of another's again: %s",
                        failure_text());
        sleep_ns(POLL_MS * NS_PER_MS);
    }
    if (object->record.type == RECORD_PHYSICAL)
        return physical_import_again(object, received.fds[0]);
    TRY(DRIVER_CALL(cuCtxSetCurrent, object->owner->real));
    if (object->source)
        return region_import(object->source, received.fds[0]);

    CUevent real = NULL;
    TRY(open_event(&info, &real));
    (void)driver.cuEventDestroy_v2(object->real);
    object_tear_down(object);
    return object_set_real(object, real);
}

int imports_renew(uint64_t job, uint64_t patience_ns, const atomic_bool *cancelled) {
    uint64_t until_ns = monotonic_ns() + patience_ns;
    mark_imports(false);
    for (struct shared *shared = ipc.all, *next; shared; shared = next) {
        next = shared->hh.next;
        if (ipc_is_import(shared))
            TRY(renew(shared, job, until_ns, cancelled));
    }
    return 0;
}
