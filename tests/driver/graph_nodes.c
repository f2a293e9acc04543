/* Reading and changing the parameters of a graph's nodes. */
#include "tests/driver/graph.h"

#define ENTER_NODE(variable, handle, type_name)                                                    \
    ENTER();                                                                                       \
    FIND_NODE(variable, handle);                                                                   \
    REQUIRE((variable)->operation.params.type == NODE_TYPE(type_name), INVALID_VALUE)

static CUresult answer_kernel(const struct graph_node *node, void *ret_params, size_t size) {
    REQUIRE(ret_params, INVALID_VALUE);
    if (!object_follow(node->operation.needs)) {
        complain("a node's module has been unloaded, and the real driver would crash");
        abort();
    }
    memcpy(ret_params, &node->operation.params.kernel, size);
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS_v1 *ret_params) {
    ENTER_NODE(node, handle, KERNEL);
    return answer_kernel(node, ret_params, sizeof *ret_params);
}

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS_v2 *ret_params) {
    ENTER_NODE(node, handle, KERNEL);
    return answer_kernel(node, ret_params, sizeof *ret_params);
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode handle, CUDA_MEMCPY3D *ret_params) {
    ENTER_NODE(node, handle, MEMCPY);
    return ANSWER(ret_params, node->operation.params.memcpy.copyParams);
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode handle, CUDA_MEMSET_NODE_PARAMS *ret_params) {
    ENTER_NODE(node, handle, MEMSET);
    CUDA_MEMSET_NODE_PARAMS_v2 fill = node->operation.params.memset;
    CUDA_MEMSET_NODE_PARAMS params = {fill.dst,         fill.pitch, fill.value,
                                      fill.elementSize, fill.width, fill.height};
    return ANSWER(ret_params, params);
}

CUresult cuGraphHostNodeGetParams(CUgraphNode handle, CUDA_HOST_NODE_PARAMS *ret_params) {
    ENTER_NODE(node, handle, HOST);
    CUDA_HOST_NODE_PARAMS_v2 host = node->operation.params.host;
    return ANSWER(ret_params, ((CUDA_HOST_NODE_PARAMS){host.fn, host.userData}));
}

CUresult cuGraphBatchMemOpNodeGetParams(CUgraphNode handle,
                                        CUDA_BATCH_MEM_OP_NODE_PARAMS *ret_params) {
    ENTER_NODE(node, handle, BATCH_MEM_OP);
    CUDA_BATCH_MEM_OP_NODE_PARAMS_v2 batch = node->operation.params.memOp;
    CUDA_BATCH_MEM_OP_NODE_PARAMS params = {batch.ctx, batch.count, batch.paramArray, batch.flags};
    return ANSWER(ret_params, params);
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode handle, CUgraph *ret_graph) {
    ENTER_NODE(node, handle, GRAPH);
    REQUIRE(node->operation.child, INVALID_HANDLE);
    return ANSWER(ret_graph, node->operation.child->object.handle);
}

CUresult cuGraphEventRecordNodeGetEvent(CUgraphNode handle, CUevent *ret_event) {
    ENTER_NODE(node, handle, EVENT_RECORD);
    return ANSWER(ret_event, node->operation.params.eventRecord.event);
}

CUresult cuGraphEventWaitNodeGetEvent(CUgraphNode handle, CUevent *ret_event) {
    ENTER_NODE(node, handle, WAIT_EVENT);
    return ANSWER(ret_event, node->operation.params.eventWait.event);
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode handle, CUDA_MEM_ALLOC_NODE_PARAMS *ret_params) {
    ENTER_NODE(node, handle, MEM_ALLOC);
    CUDA_MEM_ALLOC_NODE_PARAMS_v2 kept = node->operation.params.alloc;
    CUDA_MEM_ALLOC_NODE_PARAMS params = {kept.poolProps, kept.accessDescs, kept.accessDescCount,
                                         kept.bytesize, kept.dptr};
    return ANSWER(ret_params, params);
}

CUresult cuGraphMemFreeNodeGetParams(CUgraphNode handle, CUdeviceptr *ret_address) {
    ENTER_NODE(node, handle, MEM_FREE);
    return ANSWER(ret_address, node->operation.params.free.dptr);
}

static CUresult set(CUgraphNode handle, CUgraphNodeParams params) {
    FIND_NODE(node, handle);
    return graph_node_set(node, &params);
}

CUresult cuGraphNodeSetParams(CUgraphNode node, CUgraphNodeParams *params) {
    ENTER();
    REQUIRE(params, INVALID_VALUE);
    return set(node, *params);
}

CUresult cuGraphKernelNodeSetParams(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS_v1 *params) {
    ENTER();
    return set(node, params_of_old_kernel(params));
}

CUresult cuGraphKernelNodeSetParams_v2(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS_v2 *params) {
    ENTER();
    return set(node, params_of_kernel(params));
}

CUresult cuGraphMemcpyNodeSetParams(CUgraphNode node, const CUDA_MEMCPY3D *params) {
    ENTER();
    return set(node, params_of_copy(params, NULL));
}

CUresult cuGraphMemsetNodeSetParams(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *params) {
    ENTER();
    return set(node, params_of_memset(params, NULL));
}

CUresult cuGraphHostNodeSetParams(CUgraphNode node, const CUDA_HOST_NODE_PARAMS *params) {
    ENTER();
    return set(node, params_of_host(params));
}

CUresult cuGraphBatchMemOpNodeSetParams(CUgraphNode node,
                                        const CUDA_BATCH_MEM_OP_NODE_PARAMS *params) {
    ENTER();
    return set(node, params_of_batch(params));
}

CUresult cuGraphEventRecordNodeSetEvent(CUgraphNode node, CUevent event) {
    ENTER();
    return set(node, params_of_record(event));
}

CUresult cuGraphEventWaitNodeSetEvent(CUgraphNode node, CUevent event) {
    ENTER();
    return set(node, params_of_wait(event));
}
