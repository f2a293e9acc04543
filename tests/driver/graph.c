/* How graphs and their nodes are made, cloned and destroyed. */
#include "tests/driver/graph.h"

#include "tests/driver/capture.h"

static void empty_node(struct graph_node *node) {
    if (node->operation.child)
        object_destroy(node->operation.child);
    operation_free(&node->operation);
}

static void node_finish(void *object) {
    struct graph_node *node = object;
    while (node->in)
        edge_remove(node->in);
    while (node->out)
        edge_remove(node->out);
    empty_node(node);
    DL_DELETE(node->graph->nodes, node);
    node->graph->node_count--;
}

/* A reset can reach a graph before the node or the capture that owns it. */
static void graph_finish(void *object) {
    struct graph *graph = object;
    if (graph->capture)
        capture_free(graph->capture);
    if (graph->owner)
        graph->owner->operation.child = NULL;
    while (graph->nodes)
        object_destroy(graph->nodes);
    user_holds_drop(&graph->holds);
}

struct graph *graph_new(struct context *context) {
    return object_new(context ? KIND_GRAPH : KIND_UNNAMED, sizeof(struct graph), context,
                      graph_finish);
}

static void fill_node(struct graph_node *node, struct operation operation) {
    node->operation = operation;
    if (operation.child)
        operation.child->owner = node;
}

static struct graph_node *node_new(struct graph *graph, struct operation operation) {
    struct context *context = graph->object.context;
    struct graph_node *node =
        object_new(context ? KIND_GRAPH_NODE : KIND_UNNAMED, sizeof *node, context, node_finish);
    node->graph = graph;
    fill_node(node, operation);
    DL_APPEND(graph->nodes, node);
    graph->node_count++;
    return node;
}

struct graph *graph_clone(const struct graph *original, struct context *context) {
    struct graph *clone = graph_new(context);
    FOR_EACH_NODE(node, original) {
        struct operation operation = operation_copy(&node->operation);
        if (node->operation.child)
            operation.child = graph_clone(node->operation.child, context);
        node->partner = node_new(clone, operation);
        node->partner->original_id = node->object.id;
        memcpy(node->partner->attributes, node->attributes, sizeof node->attributes);
    }
    for (const struct edge *edge = original->edges; edge; edge = edge->next)
        edge_add(edge->from->partner, edge->to->partner, edge->data);
    user_holds_copy(&clone->holds, original->holds);
    return clone;
}

bool graph_contains(const struct graph *graph, bool (*matches)(const struct graph_node *node)) {
    FOR_EACH_NODE(node, graph) {
        if (matches(node) ||
            (node->operation.child && graph_contains(node->operation.child, matches)))
            return true;
    }
    return false;
}

static bool is_memory_node(const struct graph_node *node) {
    return node->operation.block;
}

bool graph_has_memory_nodes(const struct graph *graph) {
    return graph_contains(graph, is_memory_node);
}

static bool frees(const struct graph *graph, CUdeviceptr address) {
    FOR_EACH_NODE(node, graph) {
        if (node->operation.params.type == NODE_TYPE(MEM_FREE) &&
            node->operation.params.free.dptr == address)
            return true;
    }
    return false;
}

bool graph_node_is_orphaned(const struct graph_node *node) {
    const struct operation *operation = &node->operation;
    return operation->params.type == NODE_TYPE(GRAPH)
               ? !operation->child
               : operation->needs.id && !object_follow(operation->needs);
}

static bool is_within(const struct graph *graph, const struct graph *outer) {
    return graph == outer || (graph->owner && is_within(graph->owner->graph, outer));
}

static CUresult embed(const struct graph *parent, CUDA_CHILD_GRAPH_NODE_PARAMS params,
                      struct graph **ret_child) {
    FIND_GRAPH(child, params.graph);
    REQUIRE(child != parent && params.ownership <= CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE,
            INVALID_VALUE);
    if (params.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE) {
        REQUIRE(!graph_has_memory_nodes(child), NOT_SUPPORTED);
        return ANSWER(ret_child, graph_clone(child, parent->object.context));
    }
    REQUIRE(!child->owner && !child->capture && !is_within(parent, child), INVALID_VALUE);
    return ANSWER(ret_child, child);
}

static CUresult prepare(const struct graph *graph, const CUgraphNodeParams *params,
                        struct operation *operation) {
    REQUIRE(params->type != NODE_TYPE(MEM_FREE) || !frees(graph, params->free.dptr), INVALID_VALUE);
    CHECK(operation_init(operation, params));
    return params->type == NODE_TYPE(GRAPH) ? embed(graph, params->graph, &operation->child)
                                            : CUDA_SUCCESS;
}

CUresult graph_add_node(struct graph *graph, struct dependencies dependencies,
                        const CUgraphNodeParams *params, struct graph_node **ret_node) {
    CHECK(dependencies_check(graph, dependencies));
    for (size_t i = 0; i < dependencies.count; i++)
        CHECK(edge_check(object_find(KIND_GRAPH_NODE, dependencies.nodes[i]), params->type,
                         dependency_data(dependencies, i)));
    struct operation operation = {0};
    CHECK(prepare(graph, params, &operation));

    *ret_node = node_new(graph, operation);
    for (size_t i = 0; i < dependencies.count; i++)
        edge_add(object_find(KIND_GRAPH_NODE, dependencies.nodes[i]), *ret_node,
                 dependency_data(dependencies, i));
    return CUDA_SUCCESS;
}

CUresult graph_node_set(struct graph_node *node, const CUgraphNodeParams *params) {
    REQUIRE(params->type == node->operation.params.type && params->type != NODE_TYPE(EMPTY) &&
                !is_memory_node(node),
            INVALID_VALUE);
    struct operation operation = {0};
    CHECK(prepare(node->graph, params, &operation));
    empty_node(node);
    fill_node(node, operation);
    return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *ret_handle, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(flags == 0, INVALID_VALUE);
    return ANSWER(ret_handle, graph_new(context)->object.handle);
}

CUresult cuGraphDestroy(CUgraph handle) {
    ENTER();
    FIND_GRAPH(graph, handle);
    REQUIRE(!graph->owner, INVALID_VALUE);
    REQUIRE(!graph->capture, ILLEGAL_STATE);
    object_destroy(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphClone(CUgraph *ret_handle, CUgraph handle) {
    ENTER();
    FIND_GRAPH(graph, handle);
    REQUIRE(!graph_has_memory_nodes(graph), NOT_SUPPORTED);
    return ANSWER(ret_handle, graph_clone(graph, graph->object.context)->object.handle);
}

CUresult cuGraphNodeFindInClone(CUgraphNode *ret_handle, CUgraphNode handle, CUgraph clone_handle) {
    ENTER();
    FIND_NODE(original, handle);
    FIND_GRAPH(clone, clone_handle);
    struct graph_node *node;
    DL_SEARCH_SCALAR(clone->nodes, node, original_id, original->object.id);
    REQUIRE(node, INVALID_VALUE);
    return ANSWER(ret_handle, node->object.handle);
}

CUresult cuGraphDestroyNode(CUgraphNode handle) {
    ENTER();
    FIND_NODE(node, handle);
    REQUIRE(!node->graph->capture, ILLEGAL_STATE);
    REQUIRE(!graph_has_memory_nodes(node->graph), NOT_SUPPORTED);
    object_destroy(node);
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode handle, CUgraphNodeType *ret_type) {
    ENTER();
    FIND_NODE(node, handle);
    return ANSWER(ret_type, node->operation.params.type);
}
