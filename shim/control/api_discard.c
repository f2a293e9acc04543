#include "shim/control/api_discard.h"

#include <inttypes.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/gate.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/context/context.h"

/* Memory from a pool, or that the program has mapped itself, belongs to no context. */
static struct object *context_on(int device) {
    struct object *context = context_current();
    if (context && (int)context->record.context.device == device)
        return context;
    CUcontext primary;
    unsigned flags;
    int active = 0;
    if (driver.cuDevicePrimaryCtxGetState(device, &flags, &active) != CUDA_SUCCESS || !active ||
        driver.cuDevicePrimaryCtxRetain(&primary, device) != CUDA_SUCCESS)
        return NULL;
    (void)driver.cuDevicePrimaryCtxRelease_v2(device);
    return context_or_current(to_program(primary));
}

static int check_range(uint64_t address, size_t size, struct object **ret_context) {
    CUpointer_attribute questions[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    };
    unsigned type = 0;
    CUdeviceptr start = 0;
    size_t whole = 0;
    CUcontext owner = NULL;
    int device = 0;
    void *answers[] = {&type, &start, &whole, &owner, &device};
    CUresult status = hook_cuPointerGetAttributes(COUNT_OF(questions), questions, answers, address);
    if (status != CUDA_ERROR_INVALID_VALUE)
        TRY(driver_check(status, "cuPointerGetAttributes"));
    if (type != CU_MEMORYTYPE_DEVICE || address - start >= whole)
        return fail(OUTCOME_USAGE, "%#" PRIx64 " is not in an allocation of device memory",
                    address);
    uint64_t left = start + whole - address;
    if (size > left)
        return fail(OUTCOME_USAGE,
                    "cannot discard %zu bytes at %#" PRIx64 ": its allocation ends after %" PRIu64,
                    size, address, left);
    *ret_context = owner ? context_or_current(owner) : context_on(device);
    return *ret_context ? 0 : fail(OUTCOME_REFUSED, "the memory's GPU has no context");
}

/* A stream of its own does not disturb a capture that another thread begins meanwhile. */
static int zero_in_current(CUdeviceptr address, size_t size) {
    CUstream stream;
    TRY(DRIVER_CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    int result = DRIVER_CALL(cuMemsetD8Async, address, 0, size, stream);
    if (result == 0)
        result = DRIVER_CALL(cuStreamSynchronize, stream);
    (void)driver.cuStreamDestroy_v2(stream);
    return result;
}

static int zero(CUcontext context, CUdeviceptr address, size_t size) {
    TRY(DRIVER_CALL(cuCtxPushCurrent_v2, context));
    RELAXED_SCOPE();
    int result = zero_in_current(address, size);
    (void)driver.cuCtxPopCurrent_v2(&context);
    return result;
}

static int discard_inside_gate(uint64_t address, size_t size) {
    struct object *context;
    TRY(check_range(address, size, &context));
    CUresult status = context_wait(context, 0);
    if (status == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        return fail(OUTCOME_REFUSED, "cannot discard memory while a stream capture is open");
    TRY(driver_check(status, "waiting for the GPU"));
    return zero(context->real, to_driver_address(address), size);
}

int discard(uint64_t address, size_t size) {
    if (size == 0)
        return 0;
    TRY(driver_check(gate_enter("gpusnap_discard"), "gpusnap_discard"));
    int result = discard_inside_gate(address, size);
    gate_leave();
    return result;
}
