#include "tests/driver/graph.h"

static const CUgraphNodeParams refused = {.type = (CUgraphNodeType)INT32_MAX};

/* Each version of a kernel's parameters starts as the one before it does. */
static CUgraphNodeParams widen_kernel(const void *kernel, size_t size) {
    if (!kernel)
        return refused;
    CUgraphNodeParams params = {.type = NODE_TYPE(KERNEL)};
    memcpy(&params.kernel, kernel, size);
    return params;
}

CUgraphNodeParams params_of_old_kernel(const CUDA_KERNEL_NODE_PARAMS_v1 *kernel) {
    return widen_kernel(kernel, sizeof *kernel);
}

CUgraphNodeParams params_of_kernel(const CUDA_KERNEL_NODE_PARAMS_v2 *kernel) {
    return widen_kernel(kernel, sizeof *kernel);
}

CUgraphNodeParams params_of_copy(const CUDA_MEMCPY3D *copy, CUcontext context) {
    if (!copy)
        return refused;
    return (CUgraphNodeParams){.type = NODE_TYPE(MEMCPY),
                               .memcpy = {.copyCtx = context, .copyParams = *copy}};
}

CUgraphNodeParams params_of_memset(const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context) {
    if (!fill)
        return refused;
    return (CUgraphNodeParams){.type = NODE_TYPE(MEMSET),
                               .memset = {fill->dst, fill->pitch, fill->value, fill->elementSize,
                                          fill->width, fill->height, context}};
}

CUgraphNodeParams params_of_host(const CUDA_HOST_NODE_PARAMS *host) {
    if (!host)
        return refused;
    return (CUgraphNodeParams){.type = NODE_TYPE(HOST),
                               .host = {.fn = host->fn, .userData = host->userData}};
}

CUgraphNodeParams params_of_batch(const CUDA_BATCH_MEM_OP_NODE_PARAMS *batch) {
    if (!batch)
        return refused;
    return (CUgraphNodeParams){
        .type = NODE_TYPE(BATCH_MEM_OP),
        .memOp = {batch->ctx, batch->count, batch->paramArray, batch->flags}};
}

CUgraphNodeParams params_of_child(CUgraph child) {
    return (CUgraphNodeParams){.type = NODE_TYPE(GRAPH), .graph = {.graph = child}};
}

CUgraphNodeParams params_of_record(CUevent event) {
    return (CUgraphNodeParams){.type = NODE_TYPE(EVENT_RECORD), .eventRecord.event = event};
}

CUgraphNodeParams params_of_wait(CUevent event) {
    return (CUgraphNodeParams){.type = NODE_TYPE(WAIT_EVENT), .eventWait = {event}};
}

CUgraphNodeParams params_of_free(CUdeviceptr address) {
    return (CUgraphNodeParams){.type = NODE_TYPE(MEM_FREE), .free = {address}};
}
