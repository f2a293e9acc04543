/* Graphs that are built and edited node by node. */
#include "built.h"

#include <string.h>

void build_every_type(struct scene *scene) {
    CUgraph graph = scene->graph = new_graph(), child = new_pair(scene, 10);
    CUgraphNode *nodes = scene->nodes;
    CHECK(cuGraphAddEventWaitNode(&nodes[WAIT], graph, NULL, 0, scene->events[0]));
    nodes[KERNEL] = add_mix(scene, graph, nodes[WAIT], scene->a, 1);
    CHECK(cuGraphAddMemsetNode(&nodes[SET], graph, &nodes[KERNEL], 1, MEMSET(scene->a, 7, 100),
                               scene->context));
    CHECK(cuGraphAddChildGraphNode(&nodes[CHILD], graph, &nodes[SET], 1, child));
    CHECK(cuGraphAddMemcpyNode(&nodes[TRANSFER], graph, &nodes[CHILD], 1,
                               COPY(scene->b, scene->a, KIB), scene->context));
    CHECK(cuGraphAddHostNode(&nodes[HOST], graph, &nodes[CHILD], 1, STIR(scene->pinned)));
    CHECK(cuGraphAddEmptyNode(&nodes[JOIN], graph, &nodes[TRANSFER], 2));
    CHECK(cuGraphAddEventRecordNode(&nodes[RECORD], graph, &nodes[JOIN], 1, scene->events[1]));
    CHECK(cuGraphDestroy(child));
    CHECK(cuEventRecord(scene->events[0], scene->side));
    CHECK(cuEventRecord(scene->events[1], scene->side));
    scene->exec = instantiate(graph);
}

/* The exec must keep doing what it did. */
static void edit_every_type(struct scene *scene) {
    CUgraphNode *nodes = scene->nodes;
    uint32_t turn = scene->turn % 60; /* stays inside the buffers */
    run_both(scene);
    for (size_t i = 0; i < COUNT_OF(scene->nodes); i++)
        SAY(node_at(scene->graph, i) == nodes[i]);
    CHECK(cuGraphKernelNodeSetParams(nodes[KERNEL], KERNEL_OVER(scene->mix, scene->b, turn)));
    CHECK(cuGraphMemsetNodeSetParams(nodes[SET], MEMSET(scene->a + turn * KIB, turn, 50)));
    CHECK(cuGraphMemcpyNodeSetParams(nodes[TRANSFER], COPY(scene->b + turn * KIB, scene->a, 500)));
    CHECK(cuGraphHostNodeSetParams(nodes[HOST], STIR(scene->pinned + turn)));
    CHECK(cuGraphEventWaitNodeSetEvent(nodes[WAIT], scene->events[turn % 2]));
    CHECK(cuGraphEventRecordNodeSetEvent(nodes[RECORD], scene->events[1 - turn % 2]));
}

/* The tagged structs that cuGraphAddNode takes hold handles in other places. */
static void with_tagged_nodes(struct scene *scene,
                              void (*use)(struct scene *, size_t index, CUgraphNodeParams *)) {
    uint32_t turn = scene->turn;
    CUgraphNodeParams tagged[] = {
        {.type = CU_GRAPH_NODE_TYPE_KERNEL,
         .kernel = {.func = scene->mix,
                    .gridDimX = 2,
                    .gridDimY = 1,
                    .gridDimZ = 1,
                    .blockDimX = 32,
                    .blockDimY = 1,
                    .blockDimZ = 1,
                    .kernelParams = ARGUMENTS(&scene->a, &(uint64_t){WORDS}, &turn)}},
        {.type = CU_GRAPH_NODE_TYPE_MEMSET,
         .memset = {.dst = scene->a + turn * KIB,
                    .value = turn,
                    .elementSize = 4,
                    .width = 9,
                    .height = 1,
                    .ctx = scene->context}},
        {.type = CU_GRAPH_NODE_TYPE_MEMCPY,
         .memcpy = {.copyCtx = scene->context,
                    .copyParams = *COPY(scene->b + turn * KIB, scene->a, KIB)}},
        {.type = CU_GRAPH_NODE_TYPE_HOST, .host = {.fn = stir, .userData = scene->pinned + turn}},
        {.type = CU_GRAPH_NODE_TYPE_EVENT_RECORD,
         .eventRecord = {.event = scene->events[turn % 2]}},
    };
    /* The driver wants the rest of the union to be zero, which an initialiser does not promise. */
    const size_t sizes[] = {sizeof tagged->kernel, sizeof tagged->memset, sizeof tagged->memcpy,
                            sizeof tagged->host, sizeof tagged->eventRecord};
    for (size_t i = 0; i < COUNT_OF(tagged); i++) {
        memset((char *)tagged[i].reserved1 + sizes[i], 0, sizeof tagged->reserved1 - sizes[i]);
        use(scene, i, &tagged[i]);
    }
}

static void add_tagged(struct scene *scene, size_t index, CUgraphNodeParams *tagged) {
    CHECK(cuGraphAddNode(&scene->nodes[index], scene->graph,
                         index ? &scene->nodes[index - 1] : NULL, NULL, index > 0, tagged));
}

static void set_tagged(struct scene *scene, size_t index, CUgraphNodeParams *tagged) {
    if (scene->turn % 2)
        (void)TRIED(cuGraphExecNodeSetParams(scene->exec, scene->nodes[index], tagged));
    else
        (void)TRIED(cuGraphNodeSetParams(scene->nodes[index], tagged));
}

static void build_tagged(struct scene *scene) {
    scene->graph = new_graph();
    with_tagged_nodes(scene, add_tagged);
    scene->exec = instantiate(scene->graph);
}

static void edit_tagged(struct scene *scene) {
    run_both(scene);
    with_tagged_nodes(scene, set_tagged);
}

static CUDA_BATCH_MEM_OP_NODE_PARAMS write_and_wait(const struct scene *scene,
                                                    CUstreamBatchMemOpParams pair[2]) {
    memset(pair, 0, 2 * sizeof *pair);
    pair[0].operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    pair[1].operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    pair[0].writeValue.address = pair[1].waitValue.address = scene->a + scene->turn * KIB;
    pair[0].writeValue.value = pair[1].waitValue.value = 100 + scene->turn;
    return (CUDA_BATCH_MEM_OP_NODE_PARAMS){.ctx = scene->context, .count = 2, .paramArray = pair};
}

static void build_memory_operations(struct scene *scene) {
    CUstreamBatchMemOpParams pair[2];
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = write_and_wait(scene, pair);
    scene->graph = new_graph();
    CHECK(cuGraphAddBatchMemOpNode(scene->nodes, scene->graph, NULL, 0, &batch));
    add_mix(scene, scene->graph, scene->nodes[0], scene->a, 1);
    scene->exec = instantiate(scene->graph);
}

static void edit_memory_operations(struct scene *scene) {
    CUstreamBatchMemOpParams pair[2];
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = write_and_wait(scene, pair), old = {0};
    run_both(scene);
    if (TRIED(cuGraphBatchMemOpNodeGetParams(scene->nodes[0], &old))) {
        SAY(old.ctx == scene->context);
        SAY(old.count);
        SAY(old.paramArray[0].writeValue.value);
    }
    if (scene->turn % 2)
        (void)TRIED(cuGraphExecBatchMemOpNodeSetParams(scene->exec, scene->nodes[0], &batch));
    else
        (void)TRIED(cuGraphBatchMemOpNodeSetParams(scene->nodes[0], &batch));
}

/* The node names a kernel and a context, and no function. */
static void build_from_kernel(struct scene *scene) {
    CUDA_KERNEL_NODE_PARAMS *kernel = KERNEL_OVER(NULL, scene->a, 1);
    CHECK(cuLibraryGetKernel(&kernel->kern, load_library(), "mix"));
    kernel->ctx = scene->context;
    scene->graph = new_graph();
    CHECK(cuGraphAddKernelNode(scene->nodes, scene->graph, NULL, 0, kernel));
    scene->exec = instantiate(scene->graph);
}

/* Wraps a graph in another, and ends it. */
static CUgraph nest(const struct scene *scene, CUgraph inner, uint32_t seed) {
    CUgraph outer = new_graph();
    CUgraphNode child;
    CHECK(cuGraphAddChildGraphNode(&child, outer, NULL, 0, inner));
    add_mix(scene, outer, child, scene->a, seed);
    CHECK(cuGraphDestroy(inner));
    return outer;
}

static CUgraph innermost(const struct scene *scene) {
    return embedded_in(node_at(embedded_in(node_at(scene->graph, 0)), 0));
}

static void build_nested(struct scene *scene) {
    scene->graph = nest(scene, nest(scene, new_pair(scene, 1), 5), 6);
    scene->exec = instantiate(scene->graph);
}

static void build_nested_and_hold(struct scene *scene) {
    build_nested(scene);
    scene->other_graph = innermost(scene);
    scene->nodes[0] = node_at(scene->other_graph, 1);
}

static void edit_embedded(struct scene *scene) {
    run_both(scene);
    SAY(innermost(scene) == scene->other_graph);
    CHECK(cuGraphKernelNodeSetParams(scene->nodes[0],
                                     KERNEL_OVER(scene->mix, scene->b, scene->turn)));
    scene->nodes[0] = add_mix(scene, scene->other_graph, scene->nodes[0], scene->a, 40);
}

/* No node of the embedded graphs is asked for until the second step. */
static void ask_late(struct scene *scene) {
    run(scene);
    if (scene->turn == 1)
        return;
    if (scene->turn == 2)
        scene->nodes[0] = node_at(innermost(scene), 1);
    SAY(node_at(innermost(scene), 1) == scene->nodes[0]);
    describe(scene, scene->graph);
    (void)TRIED(cuGraphExecKernelNodeSetParams(scene->exec, scene->nodes[0],
                                               KERNEL_OVER(scene->mix, scene->b, scene->turn)));
}

static void build_two_kernels(struct scene *scene) {
    scene->graph = new_graph();
    scene->nodes[0] = add_mix(scene, scene->graph, NULL, scene->a, 1);
    scene->nodes[1] = add_mix(scene, scene->graph, NULL, scene->b, 2);
    scene->exec = instantiate(scene->graph);
}

/* An edge can be removed only by naming its data. */
static void change_edge_data(struct scene *scene) {
    static const CUgraphEdgeData kinds[] = {
        {0},
        {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
         .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC},
        {.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
         .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC},
    };
    CUgraphNode *from = &scene->nodes[0], *to = &scene->nodes[1], ends[2];
    run_both(scene);
    (void)TRIED(cuGraphGetEdges(scene->graph, &ends[0], &ends[1], NULL, &(size_t){1}));
    (void)TRIED(
        cuGraphRemoveDependencies(scene->graph, from, to, &kinds[(scene->turn - 1) % 3], 1));
    (void)TRIED(cuGraphAddDependencies(scene->graph, from, to, &kinds[scene->turn % 3], 1));
}

/* Each of the last two nodes has a plain edge and a programmatic one, in either order. */
static void build_mixed_edges(struct scene *scene) {
    const CUgraphEdgeData plain = {0}, early = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                                .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    CUgraph graph = scene->graph = new_graph();
    CUgraphNode writer = add_mix(scene, graph, NULL, scene->a, 1);
    CUgraphNode bystander = add_mix(scene, graph, NULL, scene->b, 2);
    CUgraphNode first = add_mix(scene, graph, writer, scene->a, 3);
    CUgraphNode second = add_mix(scene, graph, NULL, scene->a, 4);
    CHECK(cuGraphAddDependencies(graph, &bystander, &first, &early, 1));
    CHECK(cuGraphAddDependencies(graph, &bystander, &second, &early, 1));
    CHECK(cuGraphAddDependencies(graph, &first, &second, &plain, 1));
    scene->exec = instantiate(graph);
}

/* As XLA nests its command buffers. The old parent ends, and takes its child along. */
static void move_in_child(struct scene *scene) {
    CUgraphNodeParams params = {.type = CU_GRAPH_NODE_TYPE_GRAPH};
    if (scene->graph) {
        add_mix(scene, scene->other_graph, NULL, scene->b, scene->turn);
        run_both(scene);
        CHECK(cuGraphExecDestroy(scene->exec));
        CHECK(cuGraphDestroy(scene->graph));
    }
    scene->graph = new_graph();
    params.graph.graph = scene->other_graph = new_pair(scene, scene->turn);
    params.graph.ownership = CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE;
    CHECK(cuGraphAddNode(&scene->nodes[0], scene->graph, NULL, NULL, 0, &params));
    scene->exec = instantiate(scene->graph);
}

static void change_attributes(struct scene *scene) {
    CUgraphNode first = scene->nodes[0];
    run_both(scene);
    (void)TRIED(cuGraphKernelNodeCopyAttributes(scene->nodes[1], first));
    CHECK(cuGraphKernelNodeSetAttribute(first, CU_LAUNCH_ATTRIBUTE_PRIORITY,
                                        &(CUkernelNodeAttrValue){.priority = -(int)scene->turn}));
    CHECK(cuGraphKernelNodeSetAttribute(first, CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                                        &(CUkernelNodeAttrValue){.cooperative = scene->turn == 1}));
}

/* A node's parameters are the node's to keep, so they may be read a step later. */
static void hold_parameters(struct scene *scene) {
    static CUDA_KERNEL_NODE_PARAMS held;
    run_both(scene);
    if (scene->turn > 1) {
        SAY(*(uint32_t *)held.kernelParams[2]);
        CHECK(cuGraphKernelNodeSetParams(scene->nodes[1], KERNEL_OVER(scene->mix, scene->b, 9)));
        CHECK(cuGraphExecKernelNodeSetParams(scene->exec, scene->nodes[0], &held));
    }
    CHECK(cuGraphKernelNodeSetParams(scene->nodes[0],
                                     KERNEL_OVER(scene->mix, scene->a, 70 + scene->turn)));
    CHECK(cuGraphKernelNodeGetParams(scene->nodes[0], &held));
}

static void build_chain(struct scene *scene) {
    scene->graph = new_graph();
    for (uint32_t i = 0; i < 3; i++)
        scene->nodes[i] = add_mix(scene, scene->graph, i ? scene->nodes[i - 1] : NULL, scene->a, i);
    scene->exec = instantiate(scene->graph);
}

/* Replaces the first node, so that a node comes to depend on a newer one. */
static void replace_root(struct scene *scene) {
    run_both(scene);
    CHECK(cuGraphDestroyNode(scene->nodes[0]));
    scene->nodes[0] = add_mix(scene, scene->graph, NULL, scene->a, 50 + scene->turn);
    CHECK(cuGraphAddDependencies(scene->graph, &scene->nodes[0], &scene->nodes[1], NULL, 1));
}

static void build_clone(struct scene *scene) {
    build_chain(scene);
    CHECK(cuGraphClone(&scene->other_graph, scene->graph));
}

/* Finds a node in the last step's clone, and then makes the clone the original. */
static void clone_again(struct scene *scene) {
    CUgraphNode found, newer = add_mix(scene, scene->graph, NULL, scene->b, 8);
    run_both(scene);
    (void)TRIED(cuGraphNodeFindInClone(&found, newer, scene->other_graph));
    CHECK(cuGraphNodeFindInClone(&found, scene->nodes[1], scene->other_graph));
    SAY(found == node_at(scene->other_graph, 1));
    CHECK(cuGraphKernelNodeSetParams(found, KERNEL_OVER(scene->mix, scene->a, 60 + scene->turn)));
    CHECK(cuGraphDestroy(scene->graph));
    scene->graph = scene->other_graph;
    scene->nodes[1] = found;
    CHECK(cuGraphClone(&scene->other_graph, scene->graph));
}

static void build_nothing(struct scene *scene) {
    scene->graph = new_graph();
    scene->exec = instantiate(scene->graph);
}

static void grow_late(struct scene *scene) {
    run_both(scene);
    if (scene->turn > 1)
        scene->nodes[0] = add_mix(scene, scene->graph, scene->nodes[0], scene->a, scene->turn);
}

/* Makes many handles after each replay, so that the driver reuses values that are still held. */
static void churn(struct scene *scene) {
    static struct {
        CUgraph graph;
        CUgraphNode node;
        CUgraphExec exec;
    } held[24];
    run(scene);
    for (uint32_t i = 0; i < COUNT_OF(held); i++) {
        if (held[i].graph && (i + scene->turn) % 3 == 0) {
            CHECK(cuGraphExecDestroy(held[i].exec));
            CHECK(cuGraphDestroy(held[i].graph));
            held[i].graph = NULL;
        }
        if (!held[i].graph) {
            held[i].graph = new_pair(scene, 100 * scene->turn + i);
            held[i].node = node_at(held[i].graph, 1);
            held[i].exec = instantiate(held[i].graph);
        }
    }
    for (uint32_t i = 0; i < COUNT_OF(held); i++) {
        SAY(node_at(held[i].graph, 1) == held[i].node);
        CHECK(cuGraphLaunch(held[i].exec, scene->stream));
        CHECK(cuGraphNodeSetEnabled(held[i].exec, held[i].node, (i + scene->turn) % 2));
    }
    run(scene);
}

static void build_over_two_contexts(struct scene *scene) {
    CUcontext second;
    build_chain(scene);
    CHECK(cuCtxCreate(&second, NULL, 0, 0));
    CUdeviceptr buffer = allocate(SIZE);
    CUgraphNode fill, copy;
    CHECK(cuGraphAddKernelNode(&fill, scene->graph, &scene->nodes[2], 1,
                               KERNEL_OVER(function_of(load_kernels(), "fill"), buffer, 4)));
    CHECK(cuGraphAddMemcpyNode(&copy, scene->graph, &fill, 1, COPY(scene->b, buffer, KIB), second));
    CHECK(cuCtxPopCurrent(&second));
    add_mix(scene, scene->graph, copy, scene->b, 5);
    CHECK(cuGraphExecDestroy(scene->exec));
    scene->exec = instantiate(scene->graph);
}

const struct scenario built_scenarios[] = {
    {"every_type", build_every_type, edit_every_type},
    {"tagged_nodes", build_tagged, edit_tagged},
    {"memory_operations", build_memory_operations, edit_memory_operations},
    {"kernel_handle", build_from_kernel, run_both},
    {"embedded_graphs", build_nested_and_hold, edit_embedded},
    {"late_nodes", build_nested, ask_late},
    {"edge_data", build_two_kernels, change_edge_data},
    {"mixed_edges", build_mixed_edges, run_both},
    {"moved_child", move_in_child, move_in_child},
    {"node_attributes", build_two_kernels, change_attributes},
    {"held_parameters", build_two_kernels, hold_parameters},
    {"replaced_nodes", build_chain, replace_root},
    {"clones", build_clone, clone_again},
    {"empty", build_nothing, grow_late},
    {"churn", build_chain, churn},
    {"two_contexts", build_over_two_contexts, run_both},
    {0},
};
