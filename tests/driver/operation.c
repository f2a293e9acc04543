#include "tests/driver/operation.h"

#include "tests/driver/pool.h"

static CUresult need_event(struct operation *operation, CUevent handle) {
    REQUIRE(handle, INVALID_VALUE);
    FIND(object, event, KIND_EVENT, handle);
    operation->needs = object_reference(event);
    return CUDA_SUCCESS;
}

/* Replaces NULL with the current context. */
static CUresult settle_context(CUcontext *handle) {
    FIND_CONTEXT(context, *handle);
    return ANSWER(handle, context->object.handle);
}

CUresult operation_init(struct operation *operation, const CUgraphNodeParams *params) {
    operation->params = *params;
    switch (params->type) {
    case NODE_TYPE(KERNEL):
        return kernel_prepare(operation);
    case NODE_TYPE(MEMCPY):
        CHECK(settle_context(&operation->params.memcpy.copyCtx));
        return copy_prepare(operation);
    case NODE_TYPE(MEMSET):
        CHECK(settle_context(&operation->params.memset.ctx));
        return memset_prepare(operation);
    case NODE_TYPE(HOST):
        return host_function_prepare(operation);
    case NODE_TYPE(BATCH_MEM_OP):
        CHECK(settle_context(&operation->params.memOp.ctx));
        return batch_prepare(operation);
    case NODE_TYPE(WAIT_EVENT):
        return need_event(operation, params->eventWait.event);
    case NODE_TYPE(EVENT_RECORD):
        return need_event(operation, params->eventRecord.event);
    case NODE_TYPE(MEM_ALLOC):
        return allocation_prepare(operation);
    case NODE_TYPE(MEM_FREE):
        return free_prepare(operation);
    case NODE_TYPE(GRAPH):
    case NODE_TYPE(EMPTY):
        return CUDA_SUCCESS;
    default:
        REQUIRE(params->type <= NODE_TYPE(CONDITIONAL), INVALID_VALUE);
        complain("graph nodes of type %u are not simulated", params->type);
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

struct operation operation_copy(const struct operation *original) {
    struct operation copy = *original;
    copy.child = NULL;
    if (original->work)
        copy.work = work_copy(original->work);
    if (original->storage)
        copy.storage = duplicate(original->storage, original->storage_size);
    if (copy.params.type == NODE_TYPE(KERNEL))
        kernel_relocate(&copy, original);
    else if (copy.params.type == NODE_TYPE(BATCH_MEM_OP))
        copy.params.memOp.paramArray = copy.storage;
    else if (copy.params.type == NODE_TYPE(MEM_ALLOC))
        copy.params.alloc.accessDescs = copy.storage;
    if (copy.block)
        copy.block->holds++;
    return copy;
}

void operation_free(struct operation *operation) {
    if (operation->block)
        pool_block_release(operation->block);
    free(operation->work);
    free(operation->storage);
}
