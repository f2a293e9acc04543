/* A restored copy's device memory was imported from snapctl, and the driver will not export that
 * again. So before the first export, the process stops itself and copies it, unless it has kept
 * snapctl's descriptor. */
#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/engine/engine_thread.h"
#include "shim/engine/process_state.h"
#include "shim/engine/quiesce.h"
#include "shim/engine/replay.h"
#include "shim/engine/workspaces.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/ipc/descriptor.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/memory/host_vmm.h"
#include "shim/objects/memory/stream_pool.h"
#include "shim/objects/memory/vmm.h"

static int own(struct object *region, bool *ret_spoiled) {
    if (region_is_exportable(region))
        return 0;
    TRY(workspaces_enter((CUdevice)region->record.memory.device));
    return region_make_own(region, ret_spoiled);
}

static int own_physicals(bool *ret_spoiled) {
    int result = vmm_tear_down();
    FOR_EACH_OF(object, RECORD_PHYSICAL)
        if (result == 0 && object_is_saved_as(object, RECORD_BIT(PHYSICAL)) &&
            object->record.memory.flags & (PHYSICAL_EXPORTABLE | PHYSICAL_FABRIC))
            result = own(object->source, ret_spoiled);
    *ret_spoiled |= replay_mappings() < 0;
    return *ret_spoiled ? -OUTCOME_FAILED : result;
}

static int try_to_stop(void *context, enum step step, uint64_t timeout_ms) {
    (void)context;
    int result = step == STEP_STOP ? quiesce(monotonic_ns() + timeout_ms * NS_PER_MS) : 0;
    if (result < 0)
        gate_open();
    return result;
}

static int stop_and_own(void *address_pointer) {
    uint64_t address = *(uint64_t *)address_pointer;
    uint64_t deadline_ns = monotonic_ns() + TASK_TIMEOUT_MS * NS_PER_MS;
    TRY(steps_stop(&(struct stepper){.take = try_to_stop, .deadline_ns = &deadline_ns}));
    int result = 0;
    bool spoiled = false;
    if (!address)
        result = own_physicals(&spoiled);
    else if (allocation_at(address))
        result = own(allocation_at(address)->source, &spoiled);
    if (spoiled)
        process_lose();
    gate_open();
    return result;
}

/* For a hook, which must look everything up again afterwards. Does it for the allocation at this
 * address, or with 0 for all of the program's VMM memory that may be exported. */
static CUresult copy_before_export(uint64_t address) {
    static const atomic_bool never;
    if (captures_open()) {
        say(LEVEL_ERROR, "memory that was restored cannot first be shared during a stream capture");
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    gate_leave();
    int result = process_take_turn(OPERATION_LOCK, UINT64_MAX, &never);
    bool is_dumped = result < 0; /* the gate then waits, and the hook comes here again */
    if (!is_dumped) {
        if (!process.suspended && !process.locked && !process.lost)
            result = engine_thread_run(stop_and_own, &address);
        process_end_turn();
        process_note_tidy();
    }
    CUresult status = gate_enter_again();
    if (status != CUDA_SUCCESS || result == 0 || is_dumped)
        return status;
    say(LEVEL_ERROR, "cannot share memory that was restored: %s", failure_text());
    return result == -OUTCOME_RETRY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
}

CUresult hook_cuMemExportToShareableHandle(void *shareableHandle,
                                           CUmemGenericAllocationHandle handle,
                                           CUmemAllocationHandleType handleType,
                                           unsigned long long flags) {
    if (host_vmm_has(handle))
        return host_vmm_export(handle, handleType, shareableHandle);
    uint64_t needed =
        handleType == CU_MEM_HANDLE_TYPE_FABRIC ? PHYSICAL_FABRIC : PHYSICAL_EXPORTABLE;
    struct object *physical;
    while ((physical = physical_find(handle))) {
        if (!shareableHandle || flags || !(physical->record.memory.flags & needed))
            return CUDA_ERROR_INVALID_VALUE;
        if (region_is_exportable(physical->source))
            break;
        CUresult status = copy_before_export(0);
        if (status != CUDA_SUCCESS)
            return status;
    }
    if (physical && handleType && exports_are_ours(handleType))
        return ipc_export_physical(physical, shareableHandle);
    /* Nothing tells who will have it, so it stays where it is from now on. */
    CUresult status = driver.cuMemExportToShareableHandle(shareableHandle, to_driver_memory(handle),
                                                          handleType, flags);
    if (status == CUDA_SUCCESS && physical)
        physical_leave_alone(physical);
    return status;
}

/* `pool` is whether it must be a pool's block, or must not. */
static CUresult export_block(CUdeviceptr address, bool pool, void *ret_handle) {
    for (struct allocation_view view;;) {
        if (!ret_handle || !allocation_find(address, &view) || view.is_imported ||
            (pool ? !pool_is(view.pool, POOL_EXPORTABLE) : view.pool != NULL))
            return CUDA_ERROR_INVALID_VALUE;
        struct object *allocation = allocation_at(view.start);
        if (region_is_exportable(allocation->source))
            return ipc_export(allocation, view.id, NULL, ret_handle);
        CUresult status = copy_before_export(view.start);
        if (status != CUDA_SUCCESS)
            return status;
    }
}

CUresult hook_cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr) {
    if (arena_holds(dptr))
        return export_block(dptr, false, pHandle);
    CUresult status = driver.cuIpcGetMemHandle(pHandle, to_driver_address(dptr));
    if (status == CUDA_SUCCESS)
        blocker_note(BLOCKER_SHARED_BY_DRIVER, "cuIpcGetMemHandle");
    return status;
}

CUresult hook_cuMemPoolExportPointer(CUmemPoolPtrExportData *shareData_out, CUdeviceptr ptr) {
    return arena_holds(ptr) ? export_block(ptr, true, shareData_out)
                            : driver.cuMemPoolExportPointer(shareData_out, ptr);
}
