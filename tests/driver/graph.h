/* Graphs. Each dies with the context that was current when it was made. */
#pragma once

#include "tests/driver/operation.h"
#include "tests/driver/user_object.h"

struct edge {
    struct graph_node *from, *to;
    CUgraphEdgeData data;
    struct edge *prev, *next, *prev_in, *next_in, *prev_out, *next_out;
};

struct graph_node {
    struct object object;
    struct graph *graph;
    uint64_t original_id; /* of the node that it is a clone of */
    struct operation operation;
    CUlaunchAttributeValue attributes[CU_LAUNCH_ATTRIBUTE_MAX];
    bool is_disabled;
    struct edge *in, *out;
    struct graph_node *prev, *next;

    /* Scratch, for one walk at a time. */
    struct graph_node *partner;
    size_t tally;
    uint64_t seen;
};

/* Nodes and edges are in the order of their making. */
struct graph {
    struct object object;
    struct graph_node *nodes;
    size_t node_count;
    struct edge *edges;
    struct user_hold *holds;
    struct reference exec;    /* the latest */
    struct graph_node *owner; /* of an embedded graph */
    struct capture *capture;  /* which is adding to it */
};

struct graph_exec {
    struct object object;
    struct graph *graph; /* a clone that has no handles */
    CUdevice device;
    uint64_t flags;
    struct mark last_launch;
};

struct dependencies {
    const CUgraphNode *nodes;
    const CUgraphEdgeData *data; /* or NULL */
    size_t count;
};

#define FOR_EACH_NODE(each, graph)                                                                 \
    for (struct graph_node *each = (graph)->nodes; each; each = each->next)

/* These declare `variable`, or return INVALID_VALUE for NULL and INVALID_HANDLE for a dead one. */
#define FIND_GIVEN(type, variable, kind, handle)                                                   \
    REQUIRE(handle, INVALID_VALUE);                                                                \
    FIND(type, variable, kind, handle)
#define FIND_GRAPH(variable, handle) FIND_GIVEN(graph, variable, KIND_GRAPH, handle)
#define FIND_NODE(variable, handle) FIND_GIVEN(graph_node, variable, KIND_GRAPH_NODE, handle)
#define FIND_EXEC(variable, handle) FIND_GIVEN(graph_exec, variable, KIND_GRAPH_EXEC, handle)

/* With no context, neither the graph nor its nodes have handles. */
struct graph *graph_new(struct context *context);
struct graph *graph_clone(const struct graph *original, struct context *context);

CUresult graph_add_node(struct graph *graph, struct dependencies dependencies,
                        const CUgraphNodeParams *params, struct graph_node **ret_node);
CUresult graph_node_set(struct graph_node *node, const CUgraphNodeParams *params);

/* Whether it, or a graph within it, has a node that matches. */
bool graph_contains(const struct graph *graph, bool (*matches)(const struct graph_node *node));

/* A graph with allocation or free nodes cannot be cloned, lose a part, or have two execs. */
bool graph_has_memory_nodes(const struct graph *graph);

/* Whether its function, event or child graph has been destroyed. */
bool graph_node_is_orphaned(const struct graph_node *node);

/* Checks that the nodes are distinct and in the graph. */
CUresult dependencies_check(const struct graph *graph, struct dependencies dependencies);
CUgraphEdgeData dependency_data(struct dependencies dependencies, size_t index);

CUresult edge_check(const struct graph_node *from, CUgraphNodeType to_type, CUgraphEdgeData data);
bool edge_data_equal(CUgraphEdgeData left, CUgraphEdgeData right);
void edge_add(struct graph_node *from, struct graph_node *to, CUgraphEdgeData data);
void edge_remove(struct edge *edge);

/* Gives a captured kernel node the attributes of its stream and its launch. */
struct stream;
void kernel_node_inherit(struct graph_node *node, const struct stream *stream,
                         const CUlaunchConfig *shape);

/* The parameters of each type's own entry points, in the common form. NULL gives a form that every
 * call refuses with INVALID_VALUE. */
CUgraphNodeParams params_of_old_kernel(const CUDA_KERNEL_NODE_PARAMS_v1 *kernel);
CUgraphNodeParams params_of_kernel(const CUDA_KERNEL_NODE_PARAMS_v2 *kernel);
CUgraphNodeParams params_of_copy(const CUDA_MEMCPY3D *copy, CUcontext context);
CUgraphNodeParams params_of_memset(const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context);
CUgraphNodeParams params_of_host(const CUDA_HOST_NODE_PARAMS *host);
CUgraphNodeParams params_of_batch(const CUDA_BATCH_MEM_OP_NODE_PARAMS *batch);
CUgraphNodeParams params_of_child(CUgraph child);
CUgraphNodeParams params_of_record(CUevent event);
CUgraphNodeParams params_of_wait(CUevent event);
CUgraphNodeParams params_of_free(CUdeviceptr address);
