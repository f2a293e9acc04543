/* Adding nodes of each type to a graph. */
#include "tests/driver/graph.h"

static CUresult add_with_data(CUgraphNode *ret_handle, CUgraph handle,
                              struct dependencies dependencies, CUgraphNodeParams *params) {
    FIND_GRAPH(graph, handle);
    REQUIRE(ret_handle && params, INVALID_VALUE);
    struct graph_node *node;
    CHECK(graph_add_node(graph, dependencies, params, &node));
    if (params->type == NODE_TYPE(MEM_ALLOC))
        params->alloc.dptr = node->operation.params.alloc.dptr;
    return ANSWER(ret_handle, node->object.handle);
}

static CUresult add(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after, size_t count,
                    CUgraphNodeParams params) {
    return add_with_data(ret_node, graph, (struct dependencies){after, NULL, count}, &params);
}

CUresult cuGraphAddNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                        size_t count, CUgraphNodeParams *params) {
    ENTER();
    return add_with_data(ret_node, graph, (struct dependencies){after, NULL, count}, params);
}

CUresult cuGraphAddNode_v2(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                           const CUgraphEdgeData *data, size_t count, CUgraphNodeParams *params) {
    ENTER();
    return add_with_data(ret_node, graph, (struct dependencies){after, data, count}, params);
}

CUresult cuGraphAddEmptyNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                             size_t count) {
    ENTER();
    return add(ret_node, graph, after, count, (CUgraphNodeParams){.type = NODE_TYPE(EMPTY)});
}

CUresult cuGraphAddKernelNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS_v1 *params) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_old_kernel(params));
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                                 size_t count, const CUDA_KERNEL_NODE_PARAMS_v2 *params) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_kernel(params));
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_MEMCPY3D *params, CUcontext context) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_copy(params, context));
}

CUresult cuGraphAddMemsetNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                              size_t count, const CUDA_MEMSET_NODE_PARAMS *params,
                              CUcontext context) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_memset(params, context));
}

CUresult cuGraphAddHostNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                            size_t count, const CUDA_HOST_NODE_PARAMS *params) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_host(params));
}

CUresult cuGraphAddBatchMemOpNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                                  size_t count, const CUDA_BATCH_MEM_OP_NODE_PARAMS *params) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_batch(params));
}

CUresult cuGraphAddChildGraphNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                                  size_t count, CUgraph child) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_child(child));
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                                   size_t count, CUevent event) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_record(event));
}

CUresult cuGraphAddEventWaitNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                                 size_t count, CUevent event) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_wait(event));
}

CUresult cuGraphAddMemAllocNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                                size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *params) {
    ENTER();
    REQUIRE(params, INVALID_VALUE);
    CUgraphNodeParams common = {.type = NODE_TYPE(MEM_ALLOC),
                                .alloc = {params->poolProps, params->accessDescs,
                                          params->accessDescCount, params->bytesize, 0}};
    CHECK(add_with_data(ret_node, graph, (struct dependencies){after, NULL, count}, &common));
    params->dptr = common.alloc.dptr;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemFreeNode(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                               size_t count, CUdeviceptr address) {
    ENTER();
    return add(ret_node, graph, after, count, params_of_free(address));
}
