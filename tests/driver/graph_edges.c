/* A graph's shape: changing its edges, and listing them and its nodes. */
#include "tests/driver/graph.h"

static const CUgraphEdgeData plain;

bool edge_data_equal(CUgraphEdgeData left, CUgraphEdgeData right) {
    return memcmp(&left, &right, sizeof left) == 0;
}

CUgraphEdgeData dependency_data(struct dependencies dependencies, size_t index) {
    return dependencies.data ? dependencies.data[index] : plain;
}

CUresult dependencies_check(const struct graph *graph, struct dependencies dependencies) {
    REQUIRE(dependencies.nodes || !dependencies.count, INVALID_VALUE);
    uint64_t seen = new_id();
    for (size_t i = 0; i < dependencies.count; i++) {
        FIND_NODE(node, dependencies.nodes[i]);
        REQUIRE(node->graph == graph && node->seen != seen, INVALID_VALUE);
        node->seen = seen;
    }
    return CUDA_SUCCESS;
}

/* Only kernels have ports, and a programmatic edge joins two of them. */
CUresult edge_check(const struct graph_node *from, CUgraphNodeType to_type, CUgraphEdgeData data) {
    if (edge_data_equal(data, plain))
        return CUDA_SUCCESS;
    CUgraphEdgeData meaningful = {.from_port = data.from_port, .type = data.type};
    REQUIRE(edge_data_equal(data, meaningful) && from->operation.params.type == NODE_TYPE(KERNEL) &&
                data.from_port <= CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
            INVALID_VALUE);
    REQUIRE(data.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
                ? to_type == NODE_TYPE(KERNEL)
                : !data.type && data.from_port != CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
            INVALID_VALUE);
    return CUDA_SUCCESS;
}

void edge_add(struct graph_node *from, struct graph_node *to, CUgraphEdgeData data) {
    struct edge *edge = allocate(sizeof *edge);
    *edge = (struct edge){.from = from, .to = to, .data = data};
    DL_APPEND(from->graph->edges, edge);
    DL_APPEND2(from->out, edge, prev_out, next_out);
    DL_APPEND2(to->in, edge, prev_in, next_in);
}

void edge_remove(struct edge *edge) {
    DL_DELETE(edge->from->graph->edges, edge);
    DL_DELETE2(edge->from->out, edge, prev_out, next_out);
    DL_DELETE2(edge->to->in, edge, prev_in, next_in);
    free(edge);
}

static struct edge *edge_between(CUgraphNode source, CUgraphNode target) {
    const struct graph_node *node = object_find(KIND_GRAPH_NODE, target);
    struct edge *edge;
    LL_SEARCH_SCALAR2(node->in, edge, from->object.handle, source, next_in);
    return edge;
}

/* Changes all the edges or none. A cycle is only found at instantiation. */
static CUresult change_edges(CUgraph handle, struct dependencies from, const CUgraphNode *to,
                             bool add) {
    FIND_GRAPH(graph, handle);
    REQUIRE(!from.count || (from.nodes && to), INVALID_VALUE);
    REQUIRE(add || !graph_has_memory_nodes(graph), NOT_SUPPORTED);
    for (size_t i = 0; i < from.count; i++) {
        FIND_NODE(source, from.nodes[i]);
        FIND_NODE(target, to[i]);
        REQUIRE(source->graph == graph && target->graph == graph && source != target,
                INVALID_VALUE);
        CUgraphEdgeData data = dependency_data(from, i);
        CHECK(edge_check(source, target->operation.params.type, data));
        const struct edge *edge = edge_between(from.nodes[i], to[i]);
        REQUIRE(add ? !edge : edge && edge_data_equal(edge->data, data), INVALID_VALUE);
        for (size_t earlier = 0; earlier < i; earlier++)
            REQUIRE(from.nodes[earlier] != from.nodes[i] || to[earlier] != to[i], INVALID_VALUE);
    }
    for (size_t i = 0; i < from.count; i++) {
        if (add)
            edge_add(object_find(KIND_GRAPH_NODE, from.nodes[i]),
                     object_find(KIND_GRAPH_NODE, to[i]), dependency_data(from, i));
        else
            edge_remove(edge_between(from.nodes[i], to[i]));
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                size_t count) {
    ENTER();
    return change_edges(graph, (struct dependencies){from, NULL, count}, to, true);
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *data, size_t count) {
    ENTER();
    return change_edges(graph, (struct dependencies){from, data, count}, to, true);
}

CUresult cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   size_t count) {
    ENTER();
    return change_edges(graph, (struct dependencies){from, NULL, count}, to, false);
}

CUresult cuGraphRemoveDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                      const CUgraphEdgeData *data, size_t count) {
    ENTER();
    return change_edges(graph, (struct dependencies){from, data, count}, to, false);
}

/* The caller's arrays, each of which may be missing. With none, it only wants the count. */
struct listing {
    CUgraphNode *from, *to;
    CUgraphEdgeData *data;
    size_t *count;
    size_t found;
    bool is_lossy;
};

static void list(struct listing *listing, CUgraphNode from, CUgraphNode to, CUgraphEdgeData data) {
    size_t index = listing->found++;
    if ((!listing->from && !listing->to) || !listing->count || index >= *listing->count)
        return;
    if (listing->from)
        listing->from[index] = from;
    if (listing->to)
        listing->to[index] = to;
    if (listing->data)
        listing->data[index] = data;
    else
        listing->is_lossy |= !edge_data_equal(data, plain);
}

static void list_edge(struct listing *listing, const struct edge *edge) {
    list(listing, edge->from->object.handle, edge->to->object.handle, edge->data);
}

static CUresult end_listing(struct listing *listing) {
    bool has_arrays = listing->from || listing->to;
    REQUIRE(listing->count && (has_arrays || !listing->data), INVALID_VALUE);
    REQUIRE(!listing->is_lossy, LOSSY_QUERY);
    size_t found = listing->found;
    while (has_arrays && listing->found < *listing->count)
        list(listing, NULL, NULL, plain);
    return ANSWER(listing->count, has_arrays ? MIN(found, *listing->count) : found);
}

static CUresult list_nodes(CUgraph handle, struct listing listing, bool only_roots) {
    FIND_GRAPH(graph, handle);
    FOR_EACH_NODE(node, graph) {
        if (!only_roots || !node->in)
            list(&listing, node->object.handle, NULL, plain);
    }
    return end_listing(&listing);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    ENTER();
    return list_nodes(graph, (struct listing){.from = nodes, .count = count}, false);
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    ENTER();
    return list_nodes(graph, (struct listing){.from = nodes, .count = count}, true);
}

static CUresult list_edges(CUgraph handle, struct listing listing) {
    FIND_GRAPH(graph, handle);
    REQUIRE(!listing.from == !listing.to, INVALID_VALUE);
    for (const struct edge *edge = graph->edges; edge; edge = edge->next)
        list_edge(&listing, edge);
    return end_listing(&listing);
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode *from, CUgraphNode *to, size_t *count) {
    ENTER();
    return list_edges(graph, (struct listing){.from = from, .to = to, .count = count});
}

CUresult cuGraphGetEdges_v2(CUgraph graph, CUgraphNode *from, CUgraphNode *to,
                            CUgraphEdgeData *data, size_t *count) {
    ENTER();
    return list_edges(graph,
                      (struct listing){.from = from, .to = to, .data = data, .count = count});
}

static CUresult list_dependencies(CUgraphNode handle, struct listing listing) {
    FIND_NODE(node, handle);
    for (const struct edge *edge = node->in; edge; edge = edge->next_in)
        list_edge(&listing, edge);
    return end_listing(&listing);
}

CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode *nodes, size_t *count) {
    ENTER();
    return list_dependencies(node, (struct listing){.from = nodes, .count = count});
}

CUresult cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode *nodes, CUgraphEdgeData *data,
                                       size_t *count) {
    ENTER();
    return list_dependencies(node, (struct listing){.from = nodes, .data = data, .count = count});
}

static CUresult list_dependents(CUgraphNode handle, struct listing listing) {
    FIND_NODE(node, handle);
    for (const struct edge *edge = node->out; edge; edge = edge->next_out)
        list_edge(&listing, edge);
    return end_listing(&listing);
}

CUresult cuGraphNodeGetDependentNodes(CUgraphNode node, CUgraphNode *nodes, size_t *count) {
    ENTER();
    return list_dependents(node, (struct listing){.to = nodes, .count = count});
}

CUresult cuGraphNodeGetDependentNodes_v2(CUgraphNode node, CUgraphNode *nodes,
                                         CUgraphEdgeData *data, size_t *count) {
    ENTER();
    return list_dependents(node, (struct listing){.to = nodes, .data = data, .count = count});
}
