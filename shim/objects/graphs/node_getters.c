/* A node's parameters point into the node, and the program may use them for as long as that lasts.
 * A replay would free it, so the program gets a copy, which lasts as long as the node's handle. */
#include "common/base/util.h"
#include "shim/core/blockers.h"
#include "shim/objects/call_observers.h"
#include "shim/objects/code/function.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/graphs/description.h"

struct params_copy {
    size_t size, pointer_count;
    _Alignas(16) unsigned char bytes[]; /* and then the pointers */
};

static void **pointers_of(struct params_copy *copy) {
    return (void **)(copy->bytes + argument_end(0, copy->size));
}

/* An earlier one stays, unless the parameters have changed since. */
static struct params_copy *keep(CUgraphNode handle, const void *bytes, size_t size,
                                size_t pointer_count) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&lock);
    struct object *node = object_find_typed(handle, RECORD_FOREIGN);
    if (!node)
        node = object_claim(RECORD_FOREIGN, to_driver(handle), NULL);
    struct params_copy *copy = node ? node->extra : NULL;
    if (node && (!copy || copy->size != size || copy->pointer_count != pointer_count)) {
        copy = malloc(sizeof *copy + argument_end(0, size) + pointer_count * sizeof(void *));
        free(atomic_exchange(&node->extra, copy));
    }
    if (!copy) {
        blocker_note(BLOCKER_NO_MEMORY, "a node's parameters");
        return NULL;
    }
    *copy = (struct params_copy){size, pointer_count};
    memcpy(copy->bytes, bytes, size);
    to_program_addresses(copy->bytes, size);
    return copy;
}

static void point_into(struct params_copy *copy, const struct parameter_sizes *layout,
                       CUDA_KERNEL_NODE_PARAMS_v1 *params) {
    void **pointers = pointers_of(copy);
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, copy->bytes, CU_LAUNCH_PARAM_BUFFER_SIZE,
                     &copy->size, CU_LAUNCH_PARAM_END};
    params->kernelParams = layout ? pointers : NULL;
    params->extra = layout ? NULL : memcpy(pointers, extra, sizeof extra);
    for (size_t i = 0, at = 0; layout && i < layout->count;
         at = argument_end(at, layout->sizes[i++]))
        pointers[i] = copy->bytes + at;
}

/* A node that cannot be described is never replayed, so the driver's own pointers are good. */
void note_cuGraphKernelNodeGetParams(CUgraphNode hNode, CUDA_KERNEL_NODE_PARAMS_v1 *nodeParams) {
    const size_t extra_count = 5;
    CUgraphNodeParams params = {.type = CU_GRAPH_NODE_TYPE_KERNEL};
    struct action *action = NULL;
    memcpy(&params.kernel, nodeParams, sizeof *nodeParams);
    if (action_new(&params, NULL, &action) == 0 && action->size) {
        const struct parameter_sizes *layout =
            action->in_one_buffer ? NULL : function_parameter_sizes(object_find(nodeParams->func));
        struct params_copy *copy =
            keep(hNode, action->bytes, action->size, layout ? layout->count : extra_count);
        if (copy)
            point_into(copy, layout, nodeParams);
    }
    action_free(action);
}

void note_cuGraphKernelNodeGetParams_v2(CUgraphNode hNode, CUDA_KERNEL_NODE_PARAMS *nodeParams) {
    note_cuGraphKernelNodeGetParams(hNode, (CUDA_KERNEL_NODE_PARAMS_v1 *)nodeParams);
}

void note_cuGraphBatchMemOpNodeGetParams(CUgraphNode hNode,
                                         CUDA_BATCH_MEM_OP_NODE_PARAMS *nodeParams_out) {
    size_t size = nodeParams_out->count * sizeof *nodeParams_out->paramArray;
    struct params_copy *copy = size ? keep(hNode, nodeParams_out->paramArray, size, 0) : NULL;
    if (copy)
        nodeParams_out->paramArray = (void *)copy->bytes;
}

void note_cuGraphMemcpyNodeGetParams(CUDA_MEMCPY3D *nodeParams) {
    nodeParams->srcDevice = to_program_address(nodeParams->srcDevice);
    nodeParams->dstDevice = to_program_address(nodeParams->dstDevice);
}

void note_cuGraphMemsetNodeGetParams(CUDA_MEMSET_NODE_PARAMS *nodeParams) {
    nodeParams->dst = to_program_address(nodeParams->dst);
}

void note_cuGraphNodeGetParams(CUgraphNode hNode, CUgraphNodeParams *nodeParams) {
    if (nodeParams->type == CU_GRAPH_NODE_TYPE_KERNEL)
        note_cuGraphKernelNodeGetParams(hNode, (void *)&nodeParams->kernel);
    if (nodeParams->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP)
        note_cuGraphBatchMemOpNodeGetParams(hNode, (void *)&nodeParams->memOp);
}
