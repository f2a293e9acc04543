/* Execs that are changed after they were instantiated. */
#include "built.h"

static CUgraphExecUpdateResultInfo update(CUgraphExec exec, CUgraph graph) {
    CUgraphExecUpdateResultInfo info = {0};
    (void)TRIED(cuGraphExecUpdate(exec, graph, &info));
    SAY(info.result);
    return info;
}

static void build_two_execs(struct scene *scene) {
    build_every_type(scene);
    scene->other_exec = instantiate(scene->graph);
}

/* Each step updates other nodes, so the updates have to add up. The graph and its other exec must
 * not change. */
static void update_nodes(struct scene *scene) {
    CUgraphExec exec = scene->exec;
    CUgraphNode *nodes = scene->nodes;
    uint32_t turn = scene->turn % 60; /* stays inside the buffers */
    run_both(scene);
    run_exec(scene, scene->other_exec);
    if (turn % 2) {
        CHECK(cuGraphExecKernelNodeSetParams(exec, nodes[KERNEL],
                                             KERNEL_OVER(scene->fill, scene->b, turn)));
        CHECK(cuGraphExecHostNodeSetParams(exec, nodes[HOST], STIR(scene->pinned + turn)));
    } else {
        CHECK(cuGraphExecMemsetNodeSetParams(
            exec, nodes[SET], MEMSET(scene->a + turn * KIB, turn, 100), scene->context));
        CHECK(cuGraphExecMemcpyNodeSetParams(
            exec, nodes[TRANSFER], COPY(scene->b + turn * KIB, scene->a, KIB), scene->context));
    }
}

static void update_child(struct scene *scene) {
    CUgraph child = new_pair(scene, 100 * scene->turn);
    run_both(scene);
    CHECK(cuGraphExecChildGraphNodeSetParams(scene->exec, scene->nodes[CHILD], child));
    CHECK(cuGraphDestroy(child));
}

/* The graph waits for, and records, the events that the last step gave it. */
static void swap_events(struct scene *scene) {
    CUevent awaited = scene->events[1 - scene->turn % 2], recorded = scene->events[scene->turn % 2];
    launch_slowly(function_of(scene->module, "slow_fill"), scene->side, scene->a, SIZE,
                  scene->turn);
    CHECK(cuEventRecord(awaited, scene->side));
    CHECK(cuGraphLaunch(scene->exec, scene->stream));
    CHECK(cuStreamWaitEvent(scene->side, recorded, 0));
    launch_over(scene->mix, scene->side, scene->a, SIZE, 2);
    CHECK(cuCtxSynchronize());
    run(scene);
    CHECK(cuGraphExecEventWaitNodeSetEvent(scene->exec, scene->nodes[WAIT], recorded));
    CHECK(cuGraphExecEventRecordNodeSetEvent(scene->exec, scene->nodes[RECORD], awaited));
}

/* A disabled node keeps its parameters, and takes new ones. */
static void toggle_nodes(struct scene *scene) {
    static const size_t toggled[] = {KERNEL, SET, TRANSFER};
    run_both(scene);
    for (size_t i = 0; i < COUNT_OF(toggled); i++) {
        unsigned enabled;
        CHECK(cuGraphNodeGetEnabled(scene->exec, scene->nodes[toggled[i]], &enabled));
        SAY(enabled);
        CHECK(cuGraphNodeSetEnabled(scene->exec, scene->nodes[toggled[i]],
                                    (i + scene->turn + 1) % 2));
    }
    if (scene->turn == 1)
        CHECK(cuGraphExecKernelNodeSetParams(scene->exec, scene->nodes[KERNEL],
                                             KERNEL_OVER(scene->mix, scene->b, 9)));
}

static CUgraph capture_pair(const struct scene *scene) {
    begin_capture(scene);
    launch_over(scene->mix, scene->stream, scene->a, SIZE, scene->turn);
    CHECK(cuMemcpyDtoDAsync(scene->b + scene->turn * KIB, scene->a, KIB, scene->stream));
    return end_capture(scene);
}

static void build_captured_pair(struct scene *scene) {
    scene->graph = capture_pair(scene);
    scene->exec = instantiate(scene->graph);
}

/* As llama.cpp does for each token. */
static void capture_and_update(struct scene *scene) {
    run(scene);
    CHECK(cuGraphDestroy(scene->graph));
    scene->graph = capture_pair(scene);
    update(scene->exec, scene->graph);
}

static void build_pair(struct scene *scene) {
    scene->graph = new_pair(scene, 1);
    scene->nodes[0] = node_at(scene->graph, 0);
    scene->nodes[1] = node_at(scene->graph, 1);
    scene->exec = instantiate(scene->graph);
}

/* A whole update overrides a node's, and the reverse. The exec still answers to the first graph's
 * nodes. */
static void update_both_ways(struct scene *scene) {
    CUgraph newer = new_pair(scene, 100 * scene->turn);
    unsigned enabled;
    run_both(scene);
    if (TRIED(cuGraphNodeGetEnabled(scene->exec, scene->nodes[1], &enabled)))
        SAY(enabled);
    (void)TRIED(cuGraphNodeSetEnabled(scene->exec, scene->nodes[1], scene->turn != 2));
    (void)TRIED(cuGraphExecKernelNodeSetParams(scene->exec, scene->nodes[1],
                                               KERNEL_OVER(scene->mix, scene->b, 7)));
    update(scene->exec, newer);
    (void)TRIED(cuGraphExecKernelNodeSetParams(scene->exec, scene->nodes[0],
                                               KERNEL_OVER(scene->mix, scene->b, scene->turn)));
    CHECK(cuGraphDestroy(newer));
}

/* An edit reaches the exec only by an update, which comes a step later. */
static void update_from_own_graph(struct scene *scene) {
    run(scene);
    update(scene->exec, scene->graph);
    run(scene);
    CHECK(cuGraphKernelNodeSetParams(scene->nodes[scene->turn % 2],
                                     KERNEL_OVER(scene->mix, scene->a, 10 * scene->turn)));
}

/* The exec's nodes are no longer where they were in the graph, and a new one is not among them. */
static void update_after_edits(struct scene *scene) {
    run_both(scene);
    if (scene->turn == 1)
        CHECK(cuGraphDestroyNode(scene->nodes[0]));
    else
        (void)TRIED(cuGraphNodeSetEnabled(scene->exec, scene->nodes[2], 0));
    scene->nodes[2] = add_mix(scene, scene->graph,
                              scene->turn == 1 ? scene->nodes[1] : scene->nodes[2], scene->a, 30);
    (void)TRIED(cuGraphExecKernelNodeSetParams(scene->exec, scene->nodes[1],
                                               KERNEL_OVER(scene->mix, scene->b, scene->turn)));
}

static void build_misfit(struct scene *scene) {
    build_pair(scene);
    scene->other_graph = new_graph();
    scene->nodes[2] = add_mix(scene, scene->other_graph, NULL, scene->a, 1);
    CHECK(cuGraphAddMemsetNode(&scene->nodes[3], scene->other_graph, &scene->nodes[2], 1,
                               MEMSET(scene->a, 1, 1), scene->context));
}

static void say_which(const struct scene *scene, CUgraphNode node) {
    size_t index = 0;
    while (index < COUNT_OF(scene->nodes) && scene->nodes[index] != node)
        index++;
    SAY(index);
}

/* Each refusal names a node that the program holds, and leaves the exec as it was. */
static void fail_to_update(struct scene *scene) {
    CUgraphNode *nodes = scene->nodes;
    CUgraphExec exec;
    CUDA_GRAPH_INSTANTIATE_PARAMS outcome = {0};
    run(scene);
    say_which(scene, update(scene->exec, scene->other_graph).errorNode);

    CHECK(cuGraphRemoveDependencies(scene->graph, &nodes[0], &nodes[1], NULL, 1));
    CUgraphExecUpdateResultInfo info = update(scene->exec, scene->graph);
    say_which(scene, info.errorNode);
    say_which(scene, info.errorFromNode);
    CHECK(cuGraphAddDependencies(scene->graph, &nodes[0], &nodes[1], NULL, 1));

    if (TRIED(cuGraphAddDependencies(scene->graph, &nodes[1], &nodes[0], NULL, 1))) {
        EXPECT(!TRIED(cuGraphInstantiateWithParams(&exec, scene->graph, &outcome)));
        SAY(outcome.result_out);
        CHECK(cuGraphRemoveDependencies(scene->graph, &nodes[1], &nodes[0], NULL, 1));
    }
    (void)TRIED(cuGraphExecMemsetNodeSetParams(scene->exec, nodes[0], MEMSET(scene->a, 1, 1),
                                               scene->context));
}

/* The last node's edges are not in the order of its dependencies' creation. */
static CUgraph new_join(const struct scene *scene, uint32_t seed) {
    CUgraph graph = new_graph();
    CUgraphNode branches[2], join;
    branches[1] = add_mix(scene, graph, NULL, scene->a, seed);
    CHECK(cuGraphAddMemsetNode(&branches[0], graph, NULL, 0, MEMSET(scene->b, seed, 9),
                               scene->context));
    CHECK(cuGraphAddKernelNode(&join, graph, branches, 2, KERNEL_OVER(scene->mix, scene->b, seed)));
    return graph;
}

static void build_join(struct scene *scene) {
    scene->graph = new_join(scene, 1);
    scene->exec = instantiate(scene->graph);
}

/* An update pairs nodes by the order of their edges, so a replay has to keep that. */
static void update_join(struct scene *scene) {
    CUgraph newer = new_join(scene, 10 * scene->turn);
    CUgraphExec fresh = instantiate(newer);
    run(scene);
    update(fresh, scene->graph);
    run_exec(scene, fresh);
    update(scene->exec, newer);
    CHECK(cuGraphExecDestroy(fresh));
    CHECK(cuGraphDestroy(newer));
}

/* The stream that took the upload is gone by the first replay. */
static void build_with_flags(struct scene *scene) {
    CUDA_GRAPH_INSTANTIATE_PARAMS wishes = {.flags = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD |
                                                     CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY,
                                            .hUploadStream = scene->side};
    scene->graph = new_pair(scene, 1);
    CHECK(cuGraphInstantiateWithParams(&scene->exec, scene->graph, &wishes));
    CHECK(cuGraphInstantiate(&scene->other_exec, scene->graph,
                             CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH));
    CHECK(cuStreamSynchronize(scene->side));
    CHECK(cuStreamDestroy(scene->side));
}

static void read_flags(struct scene *scene) {
    const CUgraphExec execs[] = {scene->exec, scene->other_exec};
    for (size_t i = 0; i < COUNT_OF(execs); i++) {
        cuuint64_t flags;
        CHECK(cuGraphExecGetFlags(execs[i], &flags));
        SAY(flags);
        CHECK(cuGraphUpload(execs[i], scene->stream));
        run_exec(scene, execs[i]);
    }
}

static void update_to_global(struct scene *scene) {
    CUDA_KERNEL_NODE_PARAMS *kernel = KERNEL_OVER(function_of(scene->module, "add_to"), 0, 0);
    CHECK(cuModuleGetGlobal(&scene->global, NULL, scene->module, "counter"));
    run(scene);
    kernel->kernelParams = ARGUMENTS(&scene->global, &scene->turn);
    CHECK(cuGraphExecKernelNodeSetParams(scene->exec, scene->nodes[scene->turn % 2], kernel));
}

/* What the exec was instantiated with is freed, but it no longer uses that. */
static void move_to_new_memory(struct scene *scene) {
    CUdeviceptr old = scene->b;
    run(scene);
    scene->b = allocate(SIZE);
    CHECK(cuMemcpyDtoDAsync(scene->b, old, SIZE, scene->stream));
    CHECK(cuGraphDestroy(scene->graph));
    scene->graph = capture_pair(scene);
    EXPECT(update(scene->exec, scene->graph).result == CU_GRAPH_EXEC_UPDATE_SUCCESS);
    CHECK(cuCtxSynchronize());
    CHECK(cuMemFree(old));
}

const struct scenario updated_scenarios[] = {
    {"node_updates", build_two_execs, update_nodes},
    {"child_update", build_every_type, update_child},
    {"event_updates", build_every_type, swap_events},
    {"disabled_nodes", build_every_type, toggle_nodes},
    {"recapture", build_captured_pair, capture_and_update},
    {"mixed_updates", build_pair, update_both_ways},
    {"own_update", build_pair, update_from_own_graph},
    {"update_after_edits", build_pair, update_after_edits},
    {"failed_updates", build_misfit, fail_to_update},
    {"edge_order", build_join, update_join},
    {"flags", build_with_flags, read_flags},
    {"update_to_global", build_pair, update_to_global},
    {"moved_memory", build_captured_pair, move_to_new_memory},
    {0},
};
