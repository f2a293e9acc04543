/* Handles and addresses that hide in structs. */
#include "common/base/util.h"
#include "shim/core/blockers.h"
#include "shim/objects/call_observers.h"
#include "shim/objects/code/function.h"
#include "shim/objects/translate_arguments.h"

#define HANDLE(field) scratch_set(scratch, &(field), (uintptr_t)to_driver(field))
#define ADDRESS(field) scratch_set(scratch, &(field), to_driver_address(field))
#define ADDRESSES(field, count)                                                                    \
    scratch_set(scratch, &(field),                                                                 \
                (uintptr_t)to_driver_addresses(scratch, field, (count) * sizeof *(field)))

static CUevent *event_in(CUlaunchAttribute *attribute) {
    switch (attribute->id) {
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT:
        return &attribute->value.programmaticEvent.event;
    case CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT:
        return &attribute->value.launchCompletionEvent.event;
    default:
        return NULL;
    }
}

/* The attributes are changed in place, since the driver writes to some of them. */
HOT void to_driver_CUlaunchConfig(struct scratch *scratch, CUlaunchConfig *value) {
    value->hStream = to_driver(value->hStream);
    for (unsigned i = 0; value->attrs && i < value->numAttrs; i++) {
        CUevent *event = event_in(&value->attrs[i]);
        if (event)
            HANDLE(*event);
    }
}

/* Later versions of the struct start as the first does. */
static void to_driver_kernel_node(struct scratch *scratch, CUDA_KERNEL_NODE_PARAMS_v1 *value,
                                  CUkernel kernel) {
    void **parameters = value->kernelParams, **extra = value->extra;
    to_driver_parameters(scratch, value->func ? value->func : (CUfunction)kernel, &parameters,
                         &extra);
    scratch_set(scratch, &value->kernelParams, (uintptr_t)parameters);
    scratch_set(scratch, &value->extra, (uintptr_t)extra);
    HANDLE(value->func);
}

void to_driver_CUDA_KERNEL_NODE_PARAMS_v1(struct scratch *scratch,
                                          CUDA_KERNEL_NODE_PARAMS_v1 *value) {
    to_driver_kernel_node(scratch, value, NULL);
}

void to_driver_CUDA_KERNEL_NODE_PARAMS(struct scratch *scratch, CUDA_KERNEL_NODE_PARAMS *value) {
    to_driver_kernel_node(scratch, (CUDA_KERNEL_NODE_PARAMS_v1 *)value, value->kern);
    HANDLE(value->kern);
    HANDLE(value->ctx);
}

void to_driver_CUDA_BATCH_MEM_OP_NODE_PARAMS(struct scratch *scratch,
                                             CUDA_BATCH_MEM_OP_NODE_PARAMS *value) {
    ADDRESSES(value->paramArray, value->count);
    HANDLE(value->ctx);
}

void to_driver_CUDA_GRAPH_INSTANTIATE_PARAMS(struct scratch *scratch,
                                             CUDA_GRAPH_INSTANTIATE_PARAMS *value) {
    HANDLE(value->hUploadStream);
}

void to_driver_CUDA_MEMSET_NODE_PARAMS(struct scratch *scratch, CUDA_MEMSET_NODE_PARAMS *value) {
    ADDRESS(value->dst);
}

void to_driver_CUDA_MEMCPY2D(struct scratch *scratch, CUDA_MEMCPY2D *value) {
    ADDRESS(value->srcDevice);
    ADDRESS(value->dstDevice);
}

void to_driver_CUDA_MEMCPY3D(struct scratch *scratch, CUDA_MEMCPY3D *value) {
    ADDRESS(value->srcDevice);
    ADDRESS(value->dstDevice);
}

void to_driver_CUDA_MEMCPY3D_PEER(struct scratch *scratch, CUDA_MEMCPY3D_PEER *value) {
    ADDRESS(value->srcDevice);
    ADDRESS(value->dstDevice);
    HANDLE(value->srcContext);
    HANDLE(value->dstContext);
}

CUcontext *node_context(CUgraphNodeParams *value) {
    switch (value->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return &value->kernel.ctx;
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return &value->memcpy.copyCtx;
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return &value->memset.ctx;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return &value->memOp.ctx;
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        return &value->conditional.ctx;
#if CUDA_VERSION >= 13050
    case CU_GRAPH_NODE_TYPE_HOST:
        return &value->host.ctx;
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return &value->eventRecord.ctx;
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL:
        return &value->extSemSignal.ctx;
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT:
        return &value->extSemWait.ctx;
    case CU_GRAPH_NODE_TYPE_MEMCPY_BATCH:
        return &value->memcpyBatch.ctx;
    case CU_GRAPH_NODE_TYPE_FABRIC_CPY_BATCH:
        return &value->fabricCpyBatch.ctx;
#endif
    default:
        return NULL;
    }
}

void to_driver_CUgraphNodeParams(struct scratch *scratch, CUgraphNodeParams *value) {
    CUcontext *context = node_context(value);
    if (context)
        HANDLE(*context);
    switch (value->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        to_driver_kernel_node(scratch, (void *)&value->kernel, value->kernel.kern);
        HANDLE(value->kernel.kern);
        break;
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        to_driver_CUDA_MEMCPY3D(scratch, &value->memcpy.copyParams);
        break;
    case CU_GRAPH_NODE_TYPE_MEMSET:
        ADDRESS(value->memset.dst);
        break;
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        HANDLE(value->eventWait.event);
        break;
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        HANDLE(value->eventRecord.event);
        break;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        ADDRESSES(value->memOp.paramArray, value->memOp.count);
        break;
    case CU_GRAPH_NODE_TYPE_GRAPH:
        HANDLE(value->graph.graph);
        break;
#if CUDA_VERSION >= 13050
    case CU_GRAPH_NODE_TYPE_MEMCPY_BATCH:
        ADDRESSES(value->memcpyBatch.dsts, value->memcpyBatch.count);
        ADDRESSES(value->memcpyBatch.srcs, value->memcpyBatch.count);
        break;
    case CU_GRAPH_NODE_TYPE_FABRIC_CPY_BATCH:
        ADDRESSES(value->fabricCpyBatch.opList, value->fabricCpyBatch.numOps);
        break;
#endif
    default:
        break;
    }
}

CUgraphNode *to_driver_nodes(struct scratch *scratch, const CUgraphNode *nodes, size_t count) {
    CUgraphNode *copy = nodes && count && objects_translated
                            ? scratch_copy(scratch, nodes, count * sizeof *nodes)
                            : NULL;
    for (size_t i = 0; copy && i < count; i++)
        copy[i] = to_driver(copy[i]);
    return copy ? copy : (CUgraphNode *)nodes;
}

void to_program_nodes(CUgraphNode *nodes, size_t count) {
    for (size_t i = 0; i < count; i++)
        nodes[i] = to_program(nodes[i]);
}

/* The array of a conditional node's bodies is the driver's, and lasts as long as the node. So does
 * a copy, by lasting for good; it is rarely needed. */
void to_program_bodies(CUgraphNodeParams *value) {
    CUgraph *bodies = value->conditional.phGraph_out, *copy = NULL;
    size_t count = value->type == CU_GRAPH_NODE_TYPE_CONDITIONAL ? value->conditional.size : 0;
    for (size_t i = 0; bodies && i < count; i++) {
        if (!copy && to_program(bodies[i]) != bodies[i] && (copy = calloc(count, sizeof *copy)))
            value->conditional.phGraph_out = memcpy(copy, bodies, count * sizeof *copy);
        if (copy)
            copy[i] = to_program(bodies[i]);
    }
}

void to_program_CUgraphNodeParams(CUgraphNodeParams *value) {
    CUcontext *context = node_context(value);
    switch (value->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        to_program_CUDA_KERNEL_NODE_PARAMS((void *)&value->kernel);
        return;
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        note_cuGraphMemcpyNodeGetParams(&value->memcpy.copyParams);
        break;
    case CU_GRAPH_NODE_TYPE_MEMSET:
        value->memset.dst = to_program_address(value->memset.dst);
        break;
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        value->eventWait.event = to_program(value->eventWait.event);
        break;
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        value->eventRecord.event = to_program(value->eventRecord.event);
        break;
    case CU_GRAPH_NODE_TYPE_GRAPH:
        value->graph.graph = to_program(value->graph.graph);
        break;
    default:
        to_program_bodies(value);
    }
    if (context)
        *context = to_program(*context);
}

void to_program_CUDA_GRAPH_INSTANTIATE_PARAMS(CUDA_GRAPH_INSTANTIATE_PARAMS *value) {
    value->hErrNode_out = to_program(value->hErrNode_out);
}

void to_program_CUgraphExecUpdateResultInfo(CUgraphExecUpdateResultInfo *value) {
    value->errorNode = to_program(value->errorNode);
    value->errorFromNode = to_program(value->errorFromNode);
}

void to_program_CUDA_KERNEL_NODE_PARAMS_v1(CUDA_KERNEL_NODE_PARAMS_v1 *value) {
    if (!object_of_real(value->func))
        blocker_note(BLOCKER_UNLOGGED_CALL, "the first version of cuGraphKernelNodeGetParams");
    value->func = to_program(value->func);
}

void to_program_CUDA_KERNEL_NODE_PARAMS(CUDA_KERNEL_NODE_PARAMS *value) {
    value->func = function_to_program(value->func, value->kern, value->ctx);
    value->kern = to_program(value->kern);
    value->ctx = to_program(value->ctx);
}

void to_program_CUDA_BATCH_MEM_OP_NODE_PARAMS(CUDA_BATCH_MEM_OP_NODE_PARAMS *value) {
    value->ctx = to_program(value->ctx);
}
