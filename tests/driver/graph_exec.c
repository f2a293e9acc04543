/* Instantiating graphs and launching them. A launch runs its nodes one at a time in the stream. */
#include "tests/driver/capacity.h"
#include "tests/driver/capture.h"
#include "tests/driver/event.h"
#include "tests/driver/pool.h"

#define FLAG(name) CUDA_GRAPH_INSTANTIATE_FLAG_##name
#define NODE_BYTES (8 * KIB)

/* Returns the nodes in an order that respects the edges, and ends with NULL; short, if there is a
 * cycle. Of those that are ready the newest goes first, so that a lost edge shows. */
static struct graph_node **running_order(const struct graph *graph) {
    struct graph_node **order = allocate((graph->node_count + 1) * sizeof *order);
    AUTO_FREE struct graph_node **ready = allocate(graph->node_count * sizeof *ready);
    size_t ready_count = 0;
    FOR_EACH_NODE(node, graph) {
        const struct edge *edge;
        LL_COUNT2(node->in, edge, node->tally, next_in);
        if (!node->tally)
            ready[ready_count++] = node;
    }
    for (size_t done = 0; ready_count; done++) {
        order[done] = ready[--ready_count];
        for (const struct edge *edge = order[done]->out; edge; edge = edge->next_out)
            if (--edge->to->tally == 0)
                ready[ready_count++] = edge->to;
    }
    return order;
}

static bool has_cycle(const struct graph *graph) {
    AUTO_FREE struct graph_node **order = running_order(graph);
    return graph->node_count && !order[graph->node_count - 1];
}

static bool embeds_cycle(const struct graph_node *node) {
    return node->operation.child && has_cycle(node->operation.child);
}

static bool needs_host(const struct graph_node *node) {
    return node->operation.params.type > NODE_TYPE(MEMSET) && !node->operation.child;
}

static void exec_finish(void *object) {
    struct graph_exec *exec = object;
    capacity_return(exec->device, exec->graph->node_count * NODE_BYTES);
    object_destroy(exec->graph);
}

static CUresult instantiate(CUgraphExec *ret_handle, CUgraph handle, uint64_t flags,
                            CUgraphInstantiateResult *ret_result) {
    *ret_result = CUDA_GRAPH_INSTANTIATE_ERROR;
    FIND_CONTEXT(context, NULL);
    FIND_GRAPH(graph, handle);
    bool is_for_device = flags & FLAG(DEVICE_LAUNCH);
    REQUIRE(ret_handle && flags < 2 * FLAG(USE_NODE_PRIORITY) &&
                !(is_for_device && flags & FLAG(AUTO_FREE_ON_LAUNCH)),
            INVALID_VALUE);
    REQUIRE(!graph_contains(graph, graph_node_is_orphaned), INVALID_HANDLE);
    REQUIRE(!object_follow(graph->exec) || !graph_has_memory_nodes(graph), NOT_SUPPORTED);
    *ret_result = CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE;
    REQUIRE(!has_cycle(graph) && !graph_contains(graph, embeds_cycle), INVALID_VALUE);
    *ret_result = CUDA_GRAPH_INSTANTIATE_NODE_OPERATION_NOT_SUPPORTED;
    REQUIRE(!is_for_device || (graph->nodes && !graph_contains(graph, needs_host)), INVALID_VALUE);
    *ret_result = CUDA_GRAPH_INSTANTIATE_ERROR;
    CHECK(capacity_take(context->device, graph->node_count * NODE_BYTES));
    *ret_result = CUDA_GRAPH_INSTANTIATE_SUCCESS;

    struct graph_exec *exec = object_new(KIND_GRAPH_EXEC, sizeof *exec, context, exec_finish);
    exec->device = context->device;
    exec->graph = graph_clone(graph, NULL);
    graph->exec = object_reference(&exec->object);
    exec->flags = flags & ~(uint64_t)FLAG(UPLOAD);
    return ANSWER(ret_handle, exec->object.handle);
}

static CUresult instantiate_with_log(CUgraphExec *ret_exec, CUgraph graph, CUgraphNode *ret_node,
                                     char *log, size_t log_size) {
    SET_IF_ASKED(ret_node, NULL);
    if (log && log_size)
        *log = '\0';
    return instantiate(ret_exec, graph, 0, &(CUgraphInstantiateResult){0});
}

CUresult cuGraphInstantiate(CUgraphExec *ret_exec, CUgraph graph, CUgraphNode *ret_node, char *log,
                            size_t log_size) {
    ENTER();
    return instantiate_with_log(ret_exec, graph, ret_node, log, log_size);
}

CUresult cuGraphInstantiate_v2(CUgraphExec *ret_exec, CUgraph graph, CUgraphNode *ret_node,
                               char *log, size_t log_size) {
    ENTER();
    return instantiate_with_log(ret_exec, graph, ret_node, log, log_size);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *ret_exec, CUgraph graph,
                                     unsigned long long flags) {
    ENTER();
    REQUIRE(!(flags & FLAG(UPLOAD)), INVALID_VALUE);
    return instantiate(ret_exec, graph, flags, &(CUgraphInstantiateResult){0});
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *ret_exec, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    ENTER();
    REQUIRE(params, INVALID_VALUE);
    params->hErrNode_out = NULL;
    params->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    if (params->flags & FLAG(UPLOAD)) {
        FIND_STREAM(stream, params->hUploadStream);
        CHECK(capture_forbid_use_of(stream));
    }
    return instantiate(ret_exec, graph, params->flags, &params->result_out);
}

CUresult cuGraphExecGetFlags(CUgraphExec handle, cuuint64_t *ret_flags) {
    ENTER();
    FIND_EXEC(exec, handle);
    return ANSWER(ret_flags, exec->flags);
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    ENTER();
    FIND_EXEC(exec, handle);
    object_destroy(exec);
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec handle, CUstream stream_handle) {
    ENTER();
    FIND_EXEC(exec, handle);
    FIND_STREAM(stream, stream_handle);
    return capture_forbid_use_of(stream);
}

static bool is_still_allocated(const struct graph_node *node) {
    return node->operation.params.type == NODE_TYPE(MEM_ALLOC) &&
           node->operation.block->is_allocated;
}

static void queue_memory_node(const struct operation *operation, struct queue *queue) {
    pool_block_keep_until_done(operation->block, queue);
    pool_block_set_allocated(operation->block, operation->params.type == NODE_TYPE(MEM_ALLOC));
}

static void queue_graph(const struct graph *graph, struct queue *queue) {
    AUTO_FREE struct graph_node **order = running_order(graph);
    for (struct graph_node **node = order; *node; node++) {
        const struct operation *operation = &(*node)->operation;
        if (operation->child)
            queue_graph(operation->child, queue);
        else if (operation->params.type == NODE_TYPE(EVENT_RECORD))
            event_queue_record(object_follow(operation->needs), queue);
        else if (operation->params.type == NODE_TYPE(WAIT_EVENT))
            event_queue_wait(object_follow(operation->needs), queue);
        else if (operation->block)
            queue_memory_node(operation, queue);
        else if (operation->work && !(*node)->is_disabled)
            queue_append(queue, work_copy(operation->work));
    }
    user_holds_keep_until_done(graph->holds, queue);
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
    ENTER();
    FIND_EXEC(exec, handle);
    FIND_STREAM(stream, stream_handle);
    CHECK(capture_forbid_use_of(stream));
    REQUIRE(!graph_contains(exec->graph, graph_node_is_orphaned), INVALID_HANDLE);
    REQUIRE(exec->flags & FLAG(AUTO_FREE_ON_LAUNCH) ||
                !graph_contains(exec->graph, is_still_allocated),
            INVALID_VALUE);

    queue_append(stream->queue, work_after(exec->last_launch));
    queue_graph(exec->graph, stream->queue);
    exec->last_launch = mark_of_queue(stream->queue);
    queue_wait_for_room(stream->queue);
    return CUDA_SUCCESS;
}
