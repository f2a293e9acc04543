#include "scene.h"

#include <string.h>

void stir(void *word) {
    *(uint32_t *)word = *(uint32_t *)word * 31 + 7;
}

void scene_open(struct scene *scene, CUcontext context, CUmodule module) {
    *scene = (struct scene){
        .context = context,
        .module = module,
        .mix = function_of(module, "mix"),
        .fill = function_of(module, "fill"),
        .stream = new_stream(),
        .side = new_stream(),
        .a = allocate(SIZE),
        .b = allocate(SIZE),
        .events = {new_event(0), new_event(0)},
    };
    CHECK(cuMemAllocHost((void **)&scene->pinned, SIZE));
    memset(scene->pinned, 3, SIZE);
    launch_over(scene->fill, scene->stream, scene->a, SIZE, 1);
    launch_over(scene->fill, scene->stream, scene->b, SIZE, 2);
    CHECK(cuStreamSynchronize(scene->stream));
}

CUgraph new_graph(void) {
    CUgraph graph;
    CHECK(cuGraphCreate(&graph, 0));
    return graph;
}

CUgraphExec instantiate(CUgraph graph) {
    CUgraphExec exec;
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    return exec;
}

CUgraphNode add_mix(const struct scene *scene, CUgraph graph, CUgraphNode after, CUdeviceptr buffer,
                    uint32_t seed) {
    CUgraphNode node;
    CHECK(cuGraphAddKernelNode(&node, graph, after ? &after : NULL, after != NULL,
                               KERNEL_OVER(scene->mix, buffer, seed)));
    return node;
}

CUgraph new_pair(const struct scene *scene, uint32_t seed) {
    CUgraph graph = new_graph();
    add_mix(scene, graph, add_mix(scene, graph, NULL, scene->a, seed), scene->a, seed + 1);
    return graph;
}

CUgraphNode node_at(CUgraph graph, size_t index) {
    CUgraphNode nodes[32];
    size_t count = COUNT_OF(nodes);
    CHECK(cuGraphGetNodes(graph, nodes, &count));
    EXPECT(index < count);
    return nodes[index];
}

CUgraph embedded_in(CUgraphNode node) {
    CUgraph graph;
    CHECK(cuGraphChildGraphNodeGetGraph(node, &graph));
    return graph;
}

void begin_capture(const struct scene *scene) {
    CHECK(cuStreamBeginCapture(scene->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

CUgraph end_capture(const struct scene *scene) {
    CUgraph graph;
    CHECK(cuStreamEndCapture(scene->stream, &graph));
    return graph;
}

void keep_capture(struct scene *scene) {
    scene->graph = end_capture(scene);
    scene->exec = instantiate(scene->graph);
}

void launch_with(const struct scene *scene, CUdeviceptr buffer, CUlaunchAttribute attribute) {
    CUlaunchConfig config = {4, 1, 1, 64, 1, 1, 0, scene->stream, &attribute, 1};
    CHECK(cuLaunchKernelEx(&config, scene->mix,
                           ARGUMENTS(&buffer, &(uint64_t){WORDS}, &(uint32_t){attribute.id}),
                           NULL));
}

void run_exec(const struct scene *scene, CUgraphExec exec) {
    CHECK(cuGraphLaunch(exec, scene->stream));
    CHECK(cuCtxSynchronize());
    SAY(digest_device(scene->a, SIZE));
    SAY(digest_device(scene->b, SIZE));
    SAY(digest_host(scene->pinned, SIZE));
    if (scene->global)
        SAY(read_word(scene->global));
}

void run(struct scene *scene) {
    run_exec(scene, scene->exec);
}

void run_graph(const struct scene *scene, CUgraph graph) {
    CUgraphExec exec = instantiate(graph);
    run_exec(scene, exec);
    CHECK(cuGraphExecDestroy(exec));
}

void run_both(struct scene *scene) {
    run(scene);
    describe(scene, scene->graph);
    run_graph(scene, scene->graph);
}
