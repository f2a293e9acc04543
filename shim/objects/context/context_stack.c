#include "shim/objects/context/context_stack.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/object.h"

static _Thread_local struct {
    struct stacked {
        CUcontext handle, real;
    } * entries;
    size_t depth, capacity;
} stack;

void context_stack_pushed(CUcontext handle, CUcontext real) {
    if (array_reserve(&stack.entries, &stack.capacity, stack.depth + 1, sizeof *stack.entries) < 0)
        blocker_note(BLOCKER_UNLOGGED_CALL, "cuCtxPushCurrent, with no host memory to log it");
    else
        stack.entries[stack.depth++] = (struct stacked){handle, real};
}

void context_stack_popped(void) {
    if (stack.depth)
        stack.depth--;
}

CUcontext context_stack_top(void) {
    return stack.depth ? stack.entries[stack.depth - 1].handle : NULL;
}

bool context_stack_set_later(CUcontext handle) {
    if (!stack.depth &&
        array_reserve(&stack.entries, &stack.capacity, 1, sizeof *stack.entries) < 0)
        return false;
    context_stack_popped();
    context_stack_pushed(handle, NULL);
    return true;
}

CUresult hook_cuCtxSetCurrent(CUcontext ctx) {
    CUcontext real = to_driver(ctx);
    CUresult status = driver.cuCtxSetCurrent(real);
    if (status == CUDA_SUCCESS)
        context_stack_popped();
    if (status == CUDA_SUCCESS && ctx)
        context_stack_pushed(ctx, real);
    return status;
}

static CUresult push(CUresult (*call)(CUcontext), CUcontext handle) {
    CUcontext real = to_driver(handle);
    CUresult status = call(real);
    if (status == CUDA_SUCCESS)
        context_stack_pushed(handle, real);
    return status;
}

CUresult hook_cuCtxPushCurrent(CUcontext ctx) {
    return push(driver.cuCtxPushCurrent, ctx);
}

CUresult hook_cuCtxPushCurrent_v2(CUcontext ctx) {
    return push(driver.cuCtxPushCurrent_v2, ctx);
}

static CUresult pop(CUresult (*call)(CUcontext *), CUcontext *ret_handle) {
    CUresult status = call(ret_handle);
    if (status == CUDA_SUCCESS)
        context_stack_popped();
    if (status == CUDA_SUCCESS && ret_handle)
        *ret_handle = to_program(*ret_handle);
    return status;
}

CUresult hook_cuCtxPopCurrent(CUcontext *pctx) {
    return pop(driver.cuCtxPopCurrent, pctx);
}

CUresult hook_cuCtxPopCurrent_v2(CUcontext *pctx) {
    return pop(driver.cuCtxPopCurrent_v2, pctx);
}

void context_stack_refresh(void) {
    size_t sound = 0;
    for (; sound < stack.depth; sound++) {
        const struct stacked *entry = &stack.entries[sound];
        const struct object *context = object_find_typed(entry->handle, RECORD_CONTEXT);
        if (!entry->real || (context && context->real != entry->real))
            break;
    }
    size_t depth = stack.depth;
    for (CUcontext popped; stack.depth > sound; stack.depth--)
        (void)driver.cuCtxPopCurrent_v2(&popped);
    /* A context that another thread has destroyed cannot be pushed again. */
    for (size_t i = sound; i < depth; i++)
        if (object_find_typed(stack.entries[i].handle, RECORD_CONTEXT))
            (void)hook_cuCtxPushCurrent_v2(stack.entries[i].handle);
}

void context_stack_end_thread(void) {
    free(TAKE(stack.entries));
    stack.depth = stack.capacity = 0;
}
