/* Entry points from after CUDA 13.0. A build against an older cuda.h leaves this file out. */
#include "tests/driver/capture.h"
#include "tests/driver/graph.h"

CUresult cuMulticastBindMem_v2(CUmemGenericAllocationHandle team, CUdevice device, size_t offset,
                               CUmemGenericAllocationHandle memory, size_t memory_offset,
                               size_t size, unsigned long long flags) {
    (void)device;
    return cuMulticastBindMem(team, offset, memory, memory_offset, size, flags);
}

CUresult cuMulticastBindAddr_v2(CUmemGenericAllocationHandle team, CUdevice device, size_t offset,
                                CUdeviceptr address, size_t size, unsigned long long flags) {
    (void)device;
    return cuMulticastBindAddr(team, offset, address, size, flags);
}

CUresult cuMemcpyWithAttributesAsync(CUdeviceptr to, CUdeviceptr from, size_t size,
                                     CUmemcpyAttributes *attributes, CUstream stream) {
    REQUIRE(attributes, INVALID_VALUE);
    return cuMemcpyAsync(to, from, size, stream);
}

CUresult cuMemcpy3DWithAttributesAsync(CUDA_MEMCPY3D_BATCH_OP *copy, unsigned long long flags,
                                       CUstream stream) {
    REQUIRE(copy && !flags, INVALID_VALUE);
    REQUIRE(copy->src.type == CU_MEMCPY_OPERAND_TYPE_POINTER && copy->dst.type == copy->src.type &&
                copy->extent.height == 1 && copy->extent.depth == 1,
            NOT_SUPPORTED);
    return cuMemcpyAsync(copy->dst.op.ptr.ptr, copy->src.op.ptr.ptr, copy->extent.width, stream);
}

CUresult cuLaunchHostFunc_v2(CUstream handle, CUhostFn function, void *data, unsigned mode) {
    ENTER();
    FIND_STREAM(stream, handle);
    return stream_submit_operation(
        stream, (CUgraphNodeParams){.type = NODE_TYPE(HOST),
                                    .host = {.fn = function, .userData = data, .syncMode = mode}});
}

/* Unlike the versions before them, these two look at the context of any type of node. */
static CUresult check_context(const CUgraphNodeParams *params) {
    CALL_SCOPE();
    REQUIRE(params, INVALID_VALUE);
    FIND_CONTEXT(context, params->type == NODE_TYPE(HOST)           ? params->host.ctx
                          : params->type == NODE_TYPE(EVENT_RECORD) ? params->eventRecord.ctx
                                                                    : NULL);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddNode_v3(CUgraphNode *ret_node, CUgraph graph, const CUgraphNode *after,
                           const CUgraphEdgeData *data, size_t count, CUgraphNodeParams *params) {
    CHECK(check_context(params));
    return cuGraphAddNode_v2(ret_node, graph, after, data, count, params);
}

CUresult cuGraphNodeSetParams_v2(CUgraphNode node, CUgraphNodeParams *params) {
    CHECK(check_context(params));
    return cuGraphNodeSetParams(node, params);
}

CUresult cuGraphNodeGetParams(CUgraphNode handle, CUgraphNodeParams *ret_params) {
    ENTER();
    FIND_NODE(node, handle);
    CUgraphNodeParams params = node->operation.params;
    if (node->operation.child)
        params.graph.graph = node->operation.child->object.handle;
    return ANSWER(ret_params, params);
}

CUresult cuGraphNodeGetContainingGraph(CUgraphNode handle, CUgraph *ret_graph) {
    ENTER();
    FIND_NODE(node, handle);
    return ANSWER(ret_graph, node->graph->object.handle);
}

CUresult cuGraphGetId(CUgraph handle, unsigned *ret_id) {
    ENTER();
    FIND_GRAPH(graph, handle);
    return ANSWER(ret_id, (unsigned)graph->object.id);
}

static CUresult recapture_node(struct recapture *recapture, const CUgraphNodeParams *params,
                               struct graph_node **ret_node) {
    struct graph_node *node = *ret_node = recapture->next;
    REQUIRE(node && node->operation.params.type == params->type, GRAPH_RECAPTURE_FAILURE);
    recapture->next = node->next;
    if (recapture->callback)
        CHECK(((CUgraphRecaptureCallback)recapture->callback)(
            recapture->data, node->object.handle, &node->operation.params, params,
            CU_GRAPH_RECAPTURE_ELIGIBLE_FOR_UPDATE));
    return graph_node_set(node, params);
}

CUresult cuStreamBeginRecaptureToGraph(CUstream stream, CUstreamCaptureMode mode, CUgraph handle,
                                       CUgraphRecaptureCallback callback, void *data) {
    ENTER();
    FIND_GRAPH(graph, handle);
    CHECK(capture_begin_again(
        stream, mode, graph,
        (struct recapture){recapture_node, graph->nodes, (void *)callback, data}));
    user_holds_drop(&graph->holds);
    return CUDA_SUCCESS;
}
