#include "shim/objects/context/polls_while_asleep.h"

#include "common/base/util.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/context_stack.h"

/* Each device, as the process left it. */
static struct device_state {
    unsigned primary_flags;
    int primary_is_active;
    size_t free_bytes, total_bytes;
} device_states[DEVICES_MAX];
static int device_count;

int polls_prepare(void) {
    TRY(DRIVER_CALL(cuDeviceGetCount, &device_count));
    device_count = MIN(device_count, DEVICES_MAX);
    for (CUdevice device = 0; device < device_count; device++)
        TRY(DRIVER_CALL(cuDevicePrimaryCtxGetState, device, &device_states[device].primary_flags,
                        &device_states[device].primary_is_active));
    FOR_EACH_OF(object, RECORD_CONTEXT) {
        if (!context_is_active(object) || object->record.context.device >= DEVICES_MAX)
            continue;
        struct device_state *device_state = &device_states[object->record.context.device];
        TRY(DRIVER_CALL(cuCtxSetCurrent, object->real));
        TRY(DRIVER_CALL(cuMemGetInfo_v2, &device_state->free_bytes, &device_state->total_bytes));
    }
    return 0;
}

/* The device of a context that was active, or -1. */
static CUdevice device_of(CUcontext handle) {
    const struct object *context = object_find_typed(handle, RECORD_CONTEXT);
    if (!context || context->record.context.device >= (uint64_t)device_count)
        return -1;
    CUdevice device = (CUdevice)context->record.context.device;
    return !context->record.context.primary || device_states[device].primary_is_active ? device
                                                                                       : -1;
}

bool answer_cuCtxGetCurrent(CUcontext *pctx) {
    CUcontext current = context_stack_top();
    if (!pctx || (current && device_of(current) < 0))
        return false;
    *pctx = current;
    return true;
}

bool answer_cuCtxGetDevice_v2(CUdevice *device, CUcontext ctx) {
    CUdevice found = device_of(ctx ? ctx : context_stack_top());
    if (!device || found < 0)
        return false;
    *device = found;
    return true;
}

bool answer_cuCtxGetDevice(CUdevice *device) {
    return answer_cuCtxGetDevice_v2(device, NULL);
}

bool answer_cuCtxSetCurrent(CUcontext ctx) {
    return ctx == context_stack_top() || (device_of(ctx) >= 0 && context_stack_set_later(ctx));
}

bool answer_cuDevicePrimaryCtxGetState(CUdevice dev, unsigned int *flags, int *active) {
    if (dev < 0 || dev >= device_count || !flags || !active)
        return false;
    *flags = device_states[dev].primary_flags;
    *active = device_states[dev].primary_is_active;
    return true;
}

bool answer_cuEventQuery(CUevent hEvent) {
    return object_find_typed(hEvent, RECORD_EVENT) != NULL;
}

bool answer_cuMemGetInfo_v2(size_t *free, size_t *total) {
    CUdevice device = device_of(context_stack_top());
    if (device < 0 || !free || !total)
        return false;
    *free = device_states[device].free_bytes;
    *total = device_states[device].total_bytes;
    return true;
}

bool answer_cuStreamQuery(CUstream hStream) {
    if (!hStream || hStream == CU_STREAM_LEGACY || hStream == CU_STREAM_PER_THREAD)
        return device_of(context_stack_top()) >= 0;
    return object_find_typed(hStream, RECORD_STREAM) != NULL;
}

bool answer_cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    if (!captureStatus || !answer_cuStreamQuery(hStream))
        return false;
    *captureStatus = CU_STREAM_CAPTURE_STATUS_NONE;
    return true;
}
