/* Each call that changes one kind of node in an instantiated graph, as the general call. The first
 * version of each struct is the start of the later ones. */
#include <string.h>

#include "shim/objects/call_observers.h"

#define PARAMS(kind)                                                                               \
    CUgraphNodeParams params;                                                                      \
    memset(&params, 0, sizeof params);                                                             \
    params.type = CU_GRAPH_NODE_TYPE_##kind

void note_cuGraphExecKernelNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                         const CUDA_KERNEL_NODE_PARAMS_v1 *nodeParams) {
    PARAMS(KERNEL);
    memcpy(&params.kernel, nodeParams, sizeof *nodeParams);
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}

void note_cuGraphExecKernelNodeSetParams_v2(CUgraphExec hGraphExec, CUgraphNode hNode,
                                            const CUDA_KERNEL_NODE_PARAMS *nodeParams) {
    PARAMS(KERNEL);
    memcpy(&params.kernel, nodeParams, sizeof *nodeParams);
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}

void note_cuGraphExecMemcpyNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                         const CUDA_MEMCPY3D *copyParams, CUcontext ctx) {
    PARAMS(MEMCPY);
    params.memcpy.copyParams = *copyParams;
    params.memcpy.copyCtx = ctx;
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}

void note_cuGraphExecMemsetNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                         const CUDA_MEMSET_NODE_PARAMS *memsetParams,
                                         CUcontext ctx) {
    PARAMS(MEMSET);
    memcpy(&params.memset, memsetParams, sizeof *memsetParams);
    params.memset.ctx = ctx;
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}

void note_cuGraphExecHostNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                       const CUDA_HOST_NODE_PARAMS *nodeParams) {
    PARAMS(HOST);
    memcpy(&params.host, nodeParams, sizeof *nodeParams);
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}

void note_cuGraphExecBatchMemOpNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                             const CUDA_BATCH_MEM_OP_NODE_PARAMS *nodeParams) {
    PARAMS(BATCH_MEM_OP);
    memcpy(&params.memOp, nodeParams, sizeof *nodeParams);
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}

void note_cuGraphExecChildGraphNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                             CUgraph childGraph) {
    PARAMS(GRAPH);
    params.graph.graph = childGraph;
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}

void note_cuGraphExecEventRecordNodeSetEvent(CUgraphExec hGraphExec, CUgraphNode hNode,
                                             CUevent event) {
    PARAMS(EVENT_RECORD);
    params.eventRecord.event = event;
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}

void note_cuGraphExecEventWaitNodeSetEvent(CUgraphExec hGraphExec, CUgraphNode hNode,
                                           CUevent event) {
    PARAMS(WAIT_EVENT);
    params.eventWait.event = event;
    note_cuGraphExecNodeSetParams(hGraphExec, hNode, &params);
}
