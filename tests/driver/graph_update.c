/* Changing an instantiated graph: one node, or all of them from another graph. */
#include "tests/driver/graph.h"

#define UPDATE(name) CU_GRAPH_EXEC_UPDATE_##name

typedef CUgraphExecUpdateResultInfo verdict;

static bool is_same_shape(const CUDA_MEMSET_NODE_PARAMS_v2 *old,
                          const CUDA_MEMSET_NODE_PARAMS_v2 *fresh) {
    return old->height == fresh->height &&
           (old->height == 1 || (old->width == fresh->width && old->pitch == fresh->pitch &&
                                 old->elementSize == fresh->elementSize));
}

static CUgraphExecUpdateResult compare_operations(const struct operation *old,
                                                  const struct operation *fresh) {
    CUgraphNodeType type = old->params.type;
    if (type != fresh->params.type)
        return UPDATE(ERROR_NODE_TYPE_CHANGED);
    if (type == NODE_TYPE(KERNEL) && old->params.kernel.ctx != fresh->params.kernel.ctx)
        return UPDATE(ERROR_UNSUPPORTED_FUNCTION_CHANGE);
    if (memcmp(old->places, fresh->places, sizeof old->places) != 0 ||
        (type == NODE_TYPE(MEMSET) && !is_same_shape(&old->params.memset, &fresh->params.memset)))
        return UPDATE(ERROR_PARAMETERS_CHANGED);
    return UPDATE(SUCCESS);
}

static bool attribute_differs(const struct graph_node *node, CUlaunchAttributeID id) {
    return memcmp(node->attributes[id].pad, node->partner->attributes[id].pad,
                  sizeof node->attributes[id].pad) != 0;
}

static verdict blame(CUgraphExecUpdateResult result, const struct graph_node *node,
                     const struct graph_node *from) {
    return (verdict){result, node ? node->object.handle : NULL, from ? from->object.handle : NULL};
}

struct pairing {
    struct graph_node **pending; /* new nodes whose dependencies have yet to be paired */
    size_t count;
};

static bool pair(struct pairing *pairing, struct graph_node *old, struct graph_node *fresh) {
    if (old->partner || fresh->partner)
        return old->partner == fresh;
    old->partner = fresh;
    fresh->partner = old;
    pairing->pending[pairing->count++] = fresh;
    return true;
}

static struct graph_node *next_exit(struct graph_node *node) {
    while (node && node->out)
        node = node->next;
    return node;
}

/* As cuda.h says: exit nodes pair in their order, and dependencies in the order of their edges. */
static verdict pair_nodes(const struct graph *old, const struct graph *fresh) {
    if (old->node_count != fresh->node_count)
        return blame(UPDATE(ERROR_TOPOLOGY_CHANGED), NULL, NULL);
    FOR_EACH_NODE(node, old) {
        node->partner = NULL;
    }
    FOR_EACH_NODE(node, fresh) {
        node->partner = NULL;
    }
    AUTO_FREE struct graph_node **pending = allocate(fresh->node_count * sizeof *pending);
    struct pairing pairing = {pending, 0};
    struct graph_node *old_exit = next_exit(old->nodes);
    for (struct graph_node *node = next_exit(fresh->nodes); node; node = next_exit(node->next)) {
        if (!old_exit)
            return blame(UPDATE(ERROR_TOPOLOGY_CHANGED), node, NULL);
        pair(&pairing, old_exit, node);
        old_exit = next_exit(old_exit->next);
    }
    for (size_t i = 0; i < pairing.count; i++) {
        const struct edge *edge = pending[i]->in, *old_edge = pending[i]->partner->in;
        for (; edge && old_edge; edge = edge->next_in, old_edge = old_edge->next_in)
            if (!edge_data_equal(edge->data, old_edge->data) ||
                !pair(&pairing, old_edge->from, edge->from))
                return blame(UPDATE(ERROR_TOPOLOGY_CHANGED), pending[i], edge->from);
        if (edge || old_edge)
            return blame(UPDATE(ERROR_TOPOLOGY_CHANGED), pending[i], NULL);
    }
    return blame(UPDATE(SUCCESS), NULL, NULL);
}

/* Leaves each node with its partner, for take_over. */
static verdict compare_graphs(const struct graph *old, const struct graph *fresh, uint64_t flags) {
    verdict found = pair_nodes(old, fresh);
    for (const struct graph_node *node = fresh->nodes; node && !found.result; node = node->next) {
        if (!node->partner) /* it is in a cycle, which leads to no exit */
            return blame(UPDATE(ERROR_TOPOLOGY_CHANGED), node, NULL);
        CUgraphExecUpdateResult result =
            compare_operations(&node->partner->operation, &node->operation);
        if (result)
            return blame(result, node, NULL);
        if (graph_node_is_orphaned(node))
            return blame(UPDATE(ERROR), node, NULL);
        if (attribute_differs(node, CU_LAUNCH_ATTRIBUTE_COOPERATIVE) ||
            (flags & CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY &&
             attribute_differs(node, CU_LAUNCH_ATTRIBUTE_PRIORITY)))
            return blame(UPDATE(ERROR_ATTRIBUTES_CHANGED), node, NULL);
        if (node->operation.child)
            found = compare_graphs(node->partner->operation.child, node->operation.child, flags);
    }
    return found;
}

/* The nodes still answer to those of the graph that was instantiated, and stay disabled. */
static void take_over(struct graph *old, const struct graph *fresh) {
    FOR_EACH_NODE(node, old) {
        const struct graph_node *source = node->partner;
        if (node->operation.child) {
            take_over(node->operation.child, source->operation.child);
            continue;
        }
        operation_free(&node->operation);
        node->operation = operation_copy(&source->operation);
        memcpy(node->attributes, source->attributes, sizeof node->attributes);
    }
    user_holds_drop(&old->holds);
    user_holds_copy(&old->holds, fresh->holds);
}

static CUresult update(CUgraphExec exec_handle, CUgraph handle, verdict *ret_verdict) {
    *ret_verdict = blame(UPDATE(ERROR), NULL, NULL);
    FIND_EXEC(exec, exec_handle);
    FIND_GRAPH(graph, handle);
    *ret_verdict = compare_graphs(exec->graph, graph, exec->flags);
    REQUIRE(ret_verdict->result == UPDATE(SUCCESS), GRAPH_EXEC_UPDATE_FAILURE);
    take_over(exec->graph, graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate(CUgraphExec exec, CUgraph graph, CUgraphNode *ret_node,
                           CUgraphExecUpdateResult *ret_result) {
    ENTER();
    verdict found;
    CUresult status = update(exec, graph, &found);
    SET_IF_ASKED(ret_node, found.errorNode);
    SET_IF_ASKED(ret_result, found.result);
    return status;
}

CUresult cuGraphExecUpdate_v2(CUgraphExec exec, CUgraph graph,
                              CUgraphExecUpdateResultInfo *ret_info) {
    ENTER();
    REQUIRE(ret_info, INVALID_VALUE);
    return update(exec, graph, ret_info);
}

static struct graph_node *clone_in(const struct graph *graph, uint64_t original_id) {
    FOR_EACH_NODE(node, graph) {
        if (node->original_id == original_id)
            return node;
        struct graph_node *inner =
            node->operation.child ? clone_in(node->operation.child, original_id) : NULL;
        if (inner)
            return inner;
    }
    return NULL;
}

/* Declares `exec`, and `variable` as its node for one of the graph that was instantiated. */
#define FIND_EXEC_NODE(variable, exec_handle, node_handle)                                         \
    FIND_EXEC(exec, exec_handle);                                                                  \
    FIND_NODE(original, node_handle);                                                              \
    struct graph_node *variable = clone_in(exec->graph, original->object.id);                      \
    REQUIRE(variable, INVALID_VALUE)

static bool is_wide_copy(const CUgraphNodeParams *params) {
    return params->type == NODE_TYPE(MEMCPY) &&
           (params->memcpy.copyParams.Height > 1 || params->memcpy.copyParams.Depth > 1);
}

static CUresult set(CUgraphExec exec_handle, CUgraphNode handle, CUgraphNodeParams params) {
    FIND_EXEC_NODE(node, exec_handle, handle);
    REQUIRE(params.type == node->operation.params.type && params.type != NODE_TYPE(EMPTY) &&
                !node->operation.block && !is_wide_copy(&params) &&
                !is_wide_copy(&node->operation.params),
            INVALID_VALUE);
    if (params.type == NODE_TYPE(GRAPH)) {
        FIND_GRAPH(child, params.graph.graph);
        REQUIRE(!compare_graphs(node->operation.child, child, exec->flags).result, INVALID_VALUE);
        take_over(node->operation.child, child);
        return CUDA_SUCCESS;
    }
    struct operation operation = {0};
    CHECK(operation_init(&operation, &params));
    if (compare_operations(&node->operation, &operation) != UPDATE(SUCCESS)) {
        operation_free(&operation);
        return CUDA_ERROR_INVALID_VALUE;
    }
    operation_free(&node->operation);
    node->operation = operation;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecNodeSetParams(CUgraphExec exec, CUgraphNode node, CUgraphNodeParams *params) {
    ENTER();
    REQUIRE(params, INVALID_VALUE);
    return set(exec, node, *params);
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS_v1 *params) {
    ENTER();
    return set(exec, node, params_of_old_kernel(params));
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec exec, CUgraphNode node,
                                           const CUDA_KERNEL_NODE_PARAMS_v2 *params) {
    ENTER();
    return set(exec, node, params_of_kernel(params));
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                        const CUDA_MEMCPY3D *params, CUcontext context) {
    ENTER();
    return set(exec, node, params_of_copy(params, context));
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                        const CUDA_MEMSET_NODE_PARAMS *params, CUcontext context) {
    ENTER();
    return set(exec, node, params_of_memset(params, context));
}

CUresult cuGraphExecHostNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                      const CUDA_HOST_NODE_PARAMS *params) {
    ENTER();
    return set(exec, node, params_of_host(params));
}

CUresult cuGraphExecBatchMemOpNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                            const CUDA_BATCH_MEM_OP_NODE_PARAMS *params) {
    ENTER();
    return set(exec, node, params_of_batch(params));
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec exec, CUgraphNode node, CUgraph child) {
    ENTER();
    return set(exec, node, params_of_child(child));
}

CUresult cuGraphExecEventRecordNodeSetEvent(CUgraphExec exec, CUgraphNode node, CUevent event) {
    ENTER();
    return set(exec, node, params_of_record(event));
}

CUresult cuGraphExecEventWaitNodeSetEvent(CUgraphExec exec, CUgraphNode node, CUevent event) {
    ENTER();
    return set(exec, node, params_of_wait(event));
}

static bool can_be_disabled(const struct graph_node *node) {
    return node->operation.params.type <= NODE_TYPE(MEMSET);
}

CUresult cuGraphNodeSetEnabled(CUgraphExec exec_handle, CUgraphNode handle, unsigned is_enabled) {
    ENTER();
    FIND_EXEC_NODE(node, exec_handle, handle);
    REQUIRE(can_be_disabled(node), INVALID_VALUE);
    node->is_disabled = !is_enabled;
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetEnabled(CUgraphExec exec_handle, CUgraphNode handle, unsigned *ret_enabled) {
    ENTER();
    FIND_EXEC_NODE(node, exec_handle, handle);
    REQUIRE(can_be_disabled(node), INVALID_VALUE);
    return ANSWER(ret_enabled, !node->is_disabled);
}
