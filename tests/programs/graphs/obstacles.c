/* Graphs that a replay cannot rebuild. Each scene keeps only the exec. */
#include <string.h>

#include "scene.h"

static void keep_only_exec(struct scene *scene, CUgraph graph, unsigned flags) {
    CHECK(cuGraphInstantiate(&scene->exec, graph, flags));
    CHECK(cuGraphDestroy(graph));
}

static void build_conditional(struct scene *scene) {
    CUgraph graph = new_graph();
    CUgraphNodeParams tagged;
    memset(&tagged, 0, sizeof tagged);
    tagged.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
    tagged.conditional.type = CU_GRAPH_COND_TYPE_IF;
    tagged.conditional.size = 1;
    tagged.conditional.ctx = scene->context;
    CHECK(cuGraphConditionalHandleCreate(&tagged.conditional.handle, graph, scene->context, 1,
                                         CU_GRAPH_COND_ASSIGN_DEFAULT));
    CHECK(cuGraphAddNode(scene->nodes, graph, NULL, NULL, 0, &tagged));
    add_mix(scene, tagged.conditional.phGraph_out[0], NULL, scene->a, 1);
    keep_only_exec(scene, graph, 0);
}

static void capture_allocation(struct scene *scene) {
    CUdeviceptr scratch;
    begin_capture(scene);
    CHECK(cuMemAllocAsync(&scratch, SIZE, scene->stream));
    CHECK(cuMemcpyDtoDAsync(scratch, scene->a, SIZE, scene->stream));
    launch_over(scene->mix, scene->stream, scratch, SIZE, 1);
    CHECK(cuMemcpyDtoDAsync(scene->a, scratch, SIZE, scene->stream));
    CHECK(cuMemFreeAsync(scratch, scene->stream));
    keep_only_exec(scene, end_capture(scene), 0);
}

static void build_device_launchable(struct scene *scene) {
    keep_only_exec(scene, new_pair(scene, 1), CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH);
    CHECK(cuGraphUpload(scene->exec, scene->stream));
}

static void capture_device_updatable(struct scene *scene) {
    begin_capture(scene);
    launch_with(scene, scene->a,
                (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE,
                                    .value.deviceUpdatableKernelNode.deviceUpdatable = 1});
    keep_only_exec(scene, end_capture(scene), 0);
    CHECK(cuGraphUpload(scene->exec, scene->stream));
}

static void outlive_module(struct scene *scene) {
    CUmodule module = load_kernels();
    CUfunction mix = function_of(module, "mix");
    begin_capture(scene);
    launch_over(mix, scene->stream, scene->a, SIZE, 1);
    keep_only_exec(scene, end_capture(scene), 0);
    CHECK(cuModuleUnload(module));
}

/* The driver crashes if it is asked about this graph's node. */
static void keep_graph_past_module(struct scene *scene) {
    CUmodule module = load_kernels();
    begin_capture(scene);
    launch_over(function_of(module, "mix"), scene->stream, scene->a, SIZE, 1);
    CUgraph graph = end_capture(scene);
    CHECK(cuGraphClone(&scene->graph, graph));
    CHECK(cuGraphDestroy(graph));
    CHECK(cuModuleUnload(module));
}

static void outlive_event(struct scene *scene) {
    CUgraph graph = new_pair(scene, 1);
    CHECK(cuGraphAddEventRecordNode(scene->nodes, graph, NULL, 0, scene->events[0]));
    keep_only_exec(scene, graph, 0);
    CHECK(cuEventDestroy(scene->events[0]));
}

static void outlive_memory(struct scene *scene) {
    CUdeviceptr large = allocate(8 * MIB);
    begin_capture(scene);
    CHECK(cuMemcpyDtoDAsync(large + 4 * MIB, scene->a, SIZE, scene->stream));
    keep_only_exec(scene, end_capture(scene), 0);
    CHECK(cuMemFree(large));
}

/* For execs that may no longer be launched. */
static void run_another(struct scene *scene) {
    CUgraph graph = new_pair(scene, scene->turn);
    run_graph(scene, graph);
    CHECK(cuGraphDestroy(graph));
}

const struct scenario obstacle_scenarios[] = {
    {"conditional", build_conditional, run},
    {"allocation", capture_allocation, run},
    {"device_launch", build_device_launchable, run},
    {"device_update", capture_device_updatable, run},
    {"freed_module", outlive_module, run_another},
    {"graph_of_freed_module", keep_graph_past_module, run_another},
    {"freed_event", outlive_event, run_another},
    {"freed_memory", outlive_memory, run_another},
    {0},
};
