/* Calls from after CUDA 13.0. It works in a context of its own, whose handle a replay changes. */
#include <stdatomic.h>

#include "graphs/scene.h"

#define NODE(kind, ...) (&(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_##kind, __VA_ARGS__})

static struct scene scene;
static atomic_uint destroyed;

static CUgraphNode add(CUgraph graph, CUgraphNodeParams *params) {
    CUgraphNode node;
    CHECK(cuGraphAddNode_v3(&node, graph, NULL, NULL, 0, params));
    return node;
}

static CUgraphNodeParams params_of(CUgraphNode node) {
    CUgraphNodeParams params = {0};
    CHECK(cuGraphNodeGetParams(node, &params));
    return params;
}

static void copy(void) {
    CUmemcpyAttributes attributes = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    CUDA_MEMCPY3D_BATCH_OP back = {
        .src = {.type = CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = scene.global},
        .dst = {.type = CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = scene.b},
        .extent = {4, 1, 1},
        .srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    launch_over(scene.mix, scene.stream, scene.a, SIZE, ++scene.turn);
    CHECK(cuMemcpyWithAttributesAsync(scene.global, scene.a, 4, &attributes, scene.stream));
    CHECK(cuMemcpy3DWithAttributesAsync(&back, 0, scene.stream));
    EXPECT(back.src.op.ptr.ptr == scene.global);
    CHECK(cuStreamSynchronize(scene.stream));
    SAY(read_word(scene.b));
    SAY(cuMemcpyWithAttributesAsync(scene.a + 4, scene.b, SIZE, &attributes, scene.stream));
}

/* The graph and the pointers into its node are from the step before. */
static void read_nodes(void) {
    static CUgraph graph;
    static CUgraphNode kernel, fill, record, child;
    static void **arguments;
    if (graph) {
        CUgraph found;
        unsigned id;
        EXPECT(*(CUdeviceptr *)arguments[0] == scene.a);
        EXPECT(params_of(kernel).kernel.func == scene.mix);
        EXPECT(params_of(fill).memset.dst == scene.global);
        EXPECT(params_of(fill).memset.ctx == scene.context);
        EXPECT(params_of(record).eventRecord.event == scene.events[1]);
        EXPECT(params_of(child).graph.graph == embedded_in(child));
        CHECK(cuGraphNodeGetContainingGraph(kernel, &found));
        EXPECT(found == graph);
        CHECK(cuGraphGetId(graph, &id));
        CHECK(cuGraphDestroy(graph));
    }
    graph = new_graph();
    kernel = add_mix(&scene, graph, NULL, scene.a, 1);
    arguments = params_of(kernel).kernel.kernelParams;
    fill = add(graph, NODE(MEMSET, .memset = {scene.global, 0, 5, 4, 1, 1, scene.context}));
    add(graph, NODE(HOST, .host = {.fn = stir, .userData = scene.pinned, .ctx = scene.context}));
    record = add(graph, NODE(EVENT_RECORD, .eventRecord.event = scene.events[0]));
    CHECK(cuGraphNodeSetParams_v2(
        record,
        NODE(EVENT_RECORD, .eventRecord = {.event = scene.events[1], .ctx = scene.context})));
    /* The parent ends it, so the log must no longer hold it as a graph of its own. */
    child = add(graph, NODE(GRAPH, .graph = {new_graph(), CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE}));
    run_graph(&scene, graph);
}

static CUresult check_mismatch(void *count, CUgraphNode node, const CUgraphNodeParams *before,
                               const CUgraphNodeParams *after, CUgraphRecaptureStatus status) {
    (void)status;
    if (after->type == CU_GRAPH_NODE_TYPE_KERNEL) {
        EXPECT(node == scene.nodes[0]);
        EXPECT(before->kernel.func == scene.mix && after->kernel.func == scene.mix);
        ++*(unsigned *)count;
    }
    return CUDA_SUCCESS;
}

static void submit_work(void) {
    CUlaunchAttribute attribute = {.id = CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE,
                                   .value.sharedMemoryMode =
                                       CU_SHARED_MEMORY_MODE_ALLOW_NON_PORTABLE};
    launch_with(&scene, ++scene.turn % 2 ? scene.a : scene.b, attribute);
    CHECK(cuLaunchHostFunc_v2(scene.stream, stir, scene.pinned, CU_HOST_TASK_SPINWAIT));
}

static void begin_recapture(void) {
    static unsigned mismatches;
    SAY(mismatches);
    CHECK(cuStreamBeginRecaptureToGraph(scene.stream, CU_STREAM_CAPTURE_MODE_GLOBAL, scene.graph,
                                        check_mismatch, &mismatches));
}

static void end_recapture(void) {
    submit_work();
    EXPECT(end_capture(&scene) == scene.graph);
}

static void recapture(void) {
    CUkernelNodeAttrValue mode = {0};
    CHECK(cuGraphKernelNodeGetAttribute(scene.nodes[0], CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE,
                                        &mode));
    EXPECT(mode.sharedMemoryMode == CU_SHARED_MEMORY_MODE_ALLOW_NON_PORTABLE);
    EXPECT(params_of(node_at(scene.graph, 1)).host.syncMode == CU_HOST_TASK_SPINWAIT);
    run_graph(&scene, scene.graph);
    begin_recapture();
    end_recapture();
}

static void note_destruction(void *unused) {
    (void)unused;
    destroyed++;
}

static void give_user_object(void) {
    CUuserObject object;
    CHECK(
        cuUserObjectCreate(&object, NULL, note_destruction, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    CHECK(cuGraphRetainUserObject(scene.graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
}

static void count_destroyed(void) {
    report(destroyed, "destroyed");
}

static void allocation_node(void) {
    add(new_graph(),
        NODE(MEM_ALLOC, .alloc = {.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                                  .bytesize = SIZE}));
}

static void rdma_pool(void) {
    CUmemoryPool pool;
    CHECK(cuMemPoolCreate(&pool, &(CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                                   .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                                                   .gpuDirectRDMACapable = 1}));
}

int main(void) {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuCtxCreate(&context, NULL, 0, 0));
    /* Leaves a gap before the global, so that a replay puts it somewhere else. */
    CUmodule earlier = load_kernels();
    result_of(function_of(earlier, "count_up"), NULL);
    scene_open(&scene, context, load_kernels());
    CHECK(cuModuleGetGlobal(&scene.global, NULL, scene.module, "counter"));
    CHECK(cuModuleUnload(earlier));
    begin_capture(&scene);
    submit_work();
    scene.graph = end_capture(&scene);
    scene.nodes[0] = node_at(scene.graph, 0);
    return serve(COMMANDS({"step", copy}, {"read_nodes", read_nodes}, {"recapture", recapture},
                          {"begin_recapture", begin_recapture}, {"end_recapture", end_recapture},
                          {"give_user_object", give_user_object},
                          {"count_destroyed", count_destroyed},
                          {"allocation_node", allocation_node}, {"rdma_pool", rdma_pool}),
                 NULL);
}
