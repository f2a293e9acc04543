/* How contexts start, end and become current. */
#include "tests/driver/context.h"

#include "tests/driver/capacity.h"
#include "tests/driver/capture.h"
#include "tests/driver/pool.h"

#define STACK_DEPTH 64

static struct context *all_contexts;
static pthread_cond_t context_ended = PTHREAD_COND_INITIALIZER;

static _Thread_local struct context *stack[STACK_DEPTH];
static _Thread_local size_t stack_size;

static struct context *context_new(CUdevice device, bool is_primary) {
    struct context *context = object_new(KIND_CONTEXT, sizeof *context, NULL, NULL);
    context->device = device;
    context->is_primary = is_primary;
    LL_PREPEND(all_contexts, context);
    return context;
}

static void retire_if_unused(struct context *context) {
    if (!context->is_primary && context->state == CONTEXT_ENDED && !context->stacked)
        object_retire_handle(&context->object);
}

static CUresult context_start(struct context *context) {
    static uint64_t generations;
    CHECK(capacity_take_context(context->device));
    context->state = CONTEXT_ACTIVE;
    context->generation = ++generations;
    context->error = CUDA_SUCCESS;
    context->handles_given = 0;
    context_set_default_settings(context);
    return CUDA_SUCCESS;
}

/* Work that has not run yet is lost. */
static void context_end(struct context *context) {
    storage_destroy(context);
    if (context->state != CONTEXT_ACTIVE)
        return;
    context->state = CONTEXT_ENDING;
    context->error = CUDA_ERROR_CONTEXT_IS_DESTROYED;
    mark_wait(mark_of_context(context));
    while (context->objects)
        object_destroy(context->objects);
    for (struct context *other = all_contexts; other; other = other->next)
        if (other->peer_contexts[context->device] == context)
            other->peers &= ~(1U << context->device);
    capacity_return_context(context->device);
    context->flags = 0;
    context->state = CONTEXT_ENDED;
    retire_if_unused(context);
    pthread_cond_broadcast(&context_ended);
}

CUresult context_find_any(CUcontext handle, struct context **ret_context) {
    struct context *current = stack_size ? stack[stack_size - 1] : NULL;
    *ret_context = handle ? object_find(KIND_CONTEXT, handle) : current;
    return *ret_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult context_check(const struct context *context) {
    return context->state == CONTEXT_ACTIVE ? context->error : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult push(struct context *context) {
    REQUIRE(stack_size < STACK_DEPTH, OUT_OF_MEMORY);
    stack[stack_size++] = context;
    context->stacked++;
    return CUDA_SUCCESS;
}

static void pop(void) {
    struct context *context = stack[--stack_size];
    context->stacked--;
    retire_if_unused(context);
}

static CUresult find_primary(CUdevice device, struct context **ret_context) {
    static struct context *primaries[DEVICES_MAX];
    CHECK(device_check(device));
    if (!primaries[device])
        primaries[device] = context_new(device, true);
    while (primaries[device]->state == CONTEXT_ENDING)
        pthread_cond_wait(&context_ended, &driver_lock);
    *ret_context = primaries[device];
    return CUDA_SUCCESS;
}

#define ENTER_PRIMARY(variable, device)                                                            \
    ENTER();                                                                                       \
    struct context *variable;                                                                      \
    CHECK(find_primary(device, &(variable)))

CUresult cuDevicePrimaryCtxRetain(CUcontext *ret_handle, CUdevice device) {
    ENTER_PRIMARY(context, device);
    REQUIRE(ret_handle, INVALID_VALUE);
    if (context->state == CONTEXT_ENDED)
        CHECK(context_start(context));
    context->retains++;
    return ANSWER(ret_handle, context->object.handle);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER_PRIMARY(context, device);
    REQUIRE(context->retains, INVALID_CONTEXT);
    if (--context->retains == 0)
        context_end(context);
    return CUDA_SUCCESS;
}

/* The count of retains outlives a reset. */
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    ENTER_PRIMARY(context, device);
    context_end(context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
    ENTER_PRIMARY(context, device);
    REQUIRE(!(flags & ~(unsigned)CU_CTX_FLAGS_MASK), INVALID_VALUE);
    context->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *ret_flags, int *ret_active) {
    ENTER_PRIMARY(context, device);
    CHECK(ANSWER(ret_flags, context->flags));
    return ANSWER(ret_active, context->state == CONTEXT_ACTIVE);
}

static CUresult create(CUcontext *ret_handle, unsigned flags, CUdevice device) {
    CHECK(device_check(device));
    REQUIRE(ret_handle && !(flags & ~(unsigned)CU_CTX_FLAGS_MASK), INVALID_VALUE);
    struct context *context = context_new(device, false);
    CUresult result = context_start(context);
    retire_if_unused(context);
    CHECK(result);
    context->flags = flags;
    *ret_handle = context->object.handle;
    return push(context);
}

CUresult cuCtxCreate_v2(CUcontext *ret_handle, unsigned flags, CUdevice device) {
    ENTER();
    return create(ret_handle, flags, device);
}

CUresult cuCtxCreate_v3(CUcontext *ret_handle, CUexecAffinityParam *affinities, int count,
                        unsigned flags, CUdevice device) {
    ENTER();
    REQUIRE(!affinities || !count, UNSUPPORTED_EXEC_AFFINITY);
    return create(ret_handle, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext *ret_handle, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device) {
    ENTER();
    REQUIRE(!parameters || !parameters->numExecAffinityParams, UNSUPPORTED_EXEC_AFFINITY);
    return create(ret_handle, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext handle) {
    ENTER();
    REQUIRE(handle, INVALID_VALUE);
    struct context *context = object_find(KIND_CONTEXT, handle);
    REQUIRE(context && !context->is_primary && context->state == CONTEXT_ACTIVE, INVALID_CONTEXT);
    context_end(context);
    if (stack_size && stack[stack_size - 1] == context)
        pop();
    return CUDA_SUCCESS;
}

/* A primary context can be made current while it is not active. */
static CUresult find_pushable(CUcontext handle, struct context **ret_context) {
    CHECK(context_find_any(handle, ret_context));
    REQUIRE((*ret_context)->is_primary || (*ret_context)->state == CONTEXT_ACTIVE,
            CONTEXT_IS_DESTROYED);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
    ENTER();
    REQUIRE(handle, INVALID_VALUE);
    struct context *context;
    CHECK(find_pushable(handle, &context));
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *ret_handle) {
    ENTER();
    REQUIRE(stack_size, INVALID_CONTEXT);
    SET_IF_ASKED(ret_handle, stack[stack_size - 1]->object.handle);
    pop();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    ENTER();
    struct context *context = NULL;
    if (handle)
        CHECK(find_pushable(handle, &context));
    if (stack_size)
        pop();
    return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *ret_handle) {
    ENTER();
    return ANSWER(ret_handle, stack_size ? stack[stack_size - 1]->object.handle : NULL);
}

static CUresult synchronise(CUcontext handle) {
    FIND_CONTEXT(context, handle);
    CHECK(capture_forbid_in(context));
    mark_wait(mark_of_context(context));
    pools_release_excess();
    return context_check(context);
}

CUresult cuCtxSynchronize(void) {
    ENTER();
    return synchronise(NULL);
}

CUresult cuCtxSynchronize_v2(CUcontext handle) {
    ENTER();
    return synchronise(handle);
}
