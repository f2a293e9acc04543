/* Graphs that come from stream captures. */
#include "scene.h"

static void order(CUstream first, CUevent event, CUstream second) {
    CHECK(cuEventRecord(event, first));
    CHECK(cuStreamWaitEvent(second, event, 0));
}

/* The side branch is slow, so a lost join shows. */
static void capture_fork(struct scene *scene) {
    CUfunction slow_fill = function_of(scene->module, "slow_fill");
    begin_capture(scene);
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 1);
    order(scene->stream, scene->events[0], scene->side);
    launch_slowly(slow_fill, scene->side, scene->b, SIZE / 2, 5);
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 2);
    order(scene->side, scene->events[1], scene->stream);
    launch_over(scene->mix, scene->stream, scene->b, SIZE, 3);
    keep_capture(scene);
}

/* The graph's own events were only ever edges. */
static void capture_fork_and_drop_its_means(struct scene *scene) {
    capture_fork(scene);
    CHECK(cuGraphDestroy(scene->graph));
    CHECK(cuEventDestroy(scene->events[0]));
    CHECK(cuEventDestroy(scene->events[1]));
    CHECK(cuStreamDestroy(scene->side));
    CHECK(cuStreamDestroy(scene->stream));
    scene->stream = new_stream();
}

static void capture_attributes(struct scene *scene) {
    const CUlaunchAttribute attributes[] = {
        {.id = CU_LAUNCH_ATTRIBUTE_PRIORITY, .value.priority = -1},
        {.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1},
        {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {2, 1, 1}},
        {.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
         .value.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE},
    };
    begin_capture(scene);
    for (size_t i = 0; i < COUNT_OF(attributes); i++)
        launch_with(scene, scene->a, attributes[i]);
    keep_capture(scene);
}

/* The two kernels may overlap, so each has its own buffer. */
static void capture_programmatic_launch(struct scene *scene) {
    begin_capture(scene);
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 1);
    launch_with(scene, scene->b,
                (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                    .value.programmaticStreamSerializationAllowed = 1});
    keep_capture(scene);
}

/* The launch is valid only while its function has the attribute. */
static void capture_large_shared_memory(struct scene *scene) {
    CUfunction use_shared = function_of(scene->module, "use_shared");
    CHECK(
        cuFuncSetAttribute(use_shared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 60 * KIB));
    begin_capture(scene);
    CHECK(cuLaunchKernel(use_shared, 1, 1, 1, 1, 1, 1, 60 * KIB, scene->stream,
                         ARGUMENTS(&scene->a), NULL));
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 1);
    keep_capture(scene);
}

static void launch_packed(CUfunction function, CUstream stream, void *buffer, size_t size) {
    CHECK(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, NULL,
                         ARGUMENTS(CU_LAUNCH_PARAM_BUFFER_POINTER, buffer,
                                   CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END)));
}

static void capture_packed_parameters(struct scene *scene) {
    static uint64_t packed[3];
    packed[0] = scene->a;
    packed[1] = WORDS;
    begin_capture(scene);
    for (packed[2] = 1; packed[2] < 3; packed[2]++)
        launch_packed(scene->mix, scene->stream, packed, 2 * sizeof *packed + sizeof(uint32_t));
    keep_capture(scene);
}

/* The program never asks for the kernels' functions. */
static void capture_library_kernels(struct scene *scene) {
    CUlibrary library = load_library();
    CUkernel mix, count_hidden;
    CHECK(cuLibraryGetKernel(&mix, library, "mix"));
    CHECK(cuLibraryGetKernel(&count_hidden, library, "count_hidden"));
    launch_over((CUfunction)mix, scene->stream, scene->a, SIZE, 1);
    begin_capture(scene);
    launch((CUfunction)count_hidden, scene->stream, ARGUMENTS(&scene->b));
    launch_over((CUfunction)mix, scene->stream, scene->a, SIZE, 2);
    keep_capture(scene);
}

/* Gives the driver back the function that it named. */
static void reuse_parameters(struct scene *scene) {
    CUDA_KERNEL_NODE_PARAMS kernel = {0};
    CUgraphNode node = node_at(scene->graph, 1);
    run_both(scene);
    CHECK(cuGraphKernelNodeGetParams(node, &kernel));
    kernel.kernelParams = ARGUMENTS(&scene->a, &(uint64_t){WORDS}, &scene->turn);
    CHECK(cuGraphExecKernelNodeSetParams(scene->exec, node, &kernel));
}

static void capture_host_work(struct scene *scene) {
    static _Alignas(PAGE_BYTES) uint32_t registered[WORDS];
    CHECK(cuMemHostRegister(registered, SIZE, 0));
    begin_capture(scene);
    CHECK(cuMemcpyHtoDAsync(scene->a, scene->pinned, SIZE, scene->stream));
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 1);
    CHECK(cuMemcpyDtoHAsync(registered, scene->a, SIZE, scene->stream));
    CHECK(cuLaunchHostFunc(scene->stream, stir, &registered[9]));
    CHECK(cuMemcpyHtoDAsync(scene->b, registered, SIZE, scene->stream));
    CHECK(cuMemcpyAsync((uintptr_t)scene->pinned, scene->b, SIZE, scene->stream));
    CHECK(cuLaunchHostFunc(scene->stream, stir, scene->pinned));
    keep_capture(scene);
}

static void capture_memsets_and_copies(struct scene *scene) {
    const CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                .srcDevice = scene->a,
                                .srcPitch = 512,
                                .srcXInBytes = 8,
                                .srcY = 1,
                                .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                .dstDevice = scene->b,
                                .dstPitch = 1024,
                                .dstY = 2,
                                .WidthInBytes = 100,
                                .Height = 20};
    begin_capture(scene);
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 1);
    CHECK(cuMemsetD8Async(scene->a + 1, 0x81, 77, scene->stream));
    CHECK(cuMemsetD16Async(scene->a + 202, 0x8234, 33, scene->stream));
    CHECK(cuMemsetD32Async(scene->a + 400, 0x83456789, 11, scene->stream));
    CHECK(cuMemsetD2D16Async(scene->a + KIB, 512, 0x8456, 9, 5, scene->stream));
    CHECK(cuMemcpy2DAsync(&rows, scene->stream));
    CHECK(cuMemcpyDtoDAsync(scene->b + 3, scene->a + 5, 1001, scene->stream));
    keep_capture(scene);
}

static void capture_external_events(struct scene *scene) {
    begin_capture(scene);
    CHECK(cuStreamWaitEvent(scene->stream, scene->events[0], CU_EVENT_WAIT_EXTERNAL));
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 1);
    CHECK(cuEventRecordWithFlags(scene->events[1], scene->stream, CU_EVENT_RECORD_EXTERNAL));
    keep_capture(scene);
}

/* The graph has to wait for the side stream, which then has to wait for the graph. */
static void run_between_events(struct scene *scene) {
    launch_slowly(function_of(scene->module, "slow_fill"), scene->side, scene->a, SIZE / 2,
                  scene->turn);
    CHECK(cuEventRecord(scene->events[0], scene->side));
    CHECK(cuGraphLaunch(scene->exec, scene->stream));
    CHECK(cuStreamWaitEvent(scene->side, scene->events[1], 0));
    launch_over(scene->mix, scene->side, scene->a, SIZE, 2);
    CHECK(cuCtxSynchronize());
    run_both(scene);
}

static void capture_timing(struct scene *scene) {
    CUfunction slow_fill = function_of(scene->module, "slow_fill");
    begin_capture(scene);
    CHECK(cuEventRecordWithFlags(scene->events[0], scene->stream, CU_EVENT_RECORD_EXTERNAL));
    launch_slowly(slow_fill, scene->stream, scene->a, SIZE, 1);
    CHECK(cuEventRecordWithFlags(scene->events[1], scene->stream, CU_EVENT_RECORD_EXTERNAL));
    keep_capture(scene);
}

/* Only a graph ever records these events. Their interval must be what it was a step ago. */
static void read_timing(struct scene *scene) {
    static float last;
    float again;
    if (scene->turn > 1 && TRIED(cuEventElapsedTime(&again, scene->events[0], scene->events[1])))
        SAY(again > last - 1 && again < last + 1);
    run(scene);
    (void)TRIED(cuEventElapsedTime(&last, scene->events[0], scene->events[1]));
}

static CUgraphNode last_captured(const struct scene *scene) {
    CUstreamCaptureStatus status;
    CUgraph graph;
    const CUgraphNode *last;
    size_t count;
    CHECK(cuStreamGetCaptureInfo(scene->stream, &status, NULL, &graph, &last, NULL, &count));
    EXPECT(status == CU_STREAM_CAPTURE_STATUS_ACTIVE && count == 1);
    SAY(graph == scene->graph);
    return *last;
}

static void capture_and_note_the_end(struct scene *scene) {
    begin_capture(scene);
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 1);
    scene->nodes[0] = last_captured(scene);
    keep_capture(scene);
}

/* Captures onto the end of the old graph, with a node that is added by hand in the middle. */
static void extend_by_capture(struct scene *scene) {
    run_both(scene);
    CHECK(cuStreamBeginCaptureToGraph(scene->stream, scene->graph, scene->nodes, NULL, 1,
                                      CU_STREAM_CAPTURE_MODE_GLOBAL));
    SAY(last_captured(scene) == scene->nodes[0]);
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 10 + scene->turn);
    CUgraphNode added = add_mix(scene, scene->graph, last_captured(scene), scene->a, 20);
    CHECK(cuStreamUpdateCaptureDependencies(scene->stream, &added, NULL, 1,
                                            CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    SAY(last_captured(scene) == added);
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 30);
    scene->nodes[0] = last_captured(scene);
    SAY(end_capture(scene) == scene->graph);
}

static CUgraph capture_uses_of_global(const struct scene *scene) {
    CUfunction add_to = function_of(scene->module, "add_to");
    CUfunction count_up = function_of(scene->module, "count_up");
    CUdeviceptr global = scene->global, out = scene->b + 4;
    begin_capture(scene);
    CHECK(cuMemcpyDtoDAsync(scene->a, global, sizeof(uint32_t), scene->stream));
    launch_over(scene->mix, scene->stream, scene->a, SIZE, 1);
    CHECK(cuMemsetD8Async(global + 3, 9, 1, scene->stream));
    launch(add_to, scene->stream, ARGUMENTS(&global, &(uint32_t){1000}));
    launch_packed(add_to, scene->stream, (uint64_t[]){global, 50},
                  sizeof global + sizeof(uint32_t));
    launch(count_up, scene->stream, ARGUMENTS(&out));
    CHECK(cuMemcpyDtoHAsync(scene->pinned, global, sizeof(uint32_t), scene->stream));
    CHECK(cuLaunchHostFunc(scene->stream, stir, scene->pinned));
    CHECK(cuMemcpyHtoDAsync(global, scene->pinned, sizeof(uint32_t), scene->stream));
    return end_capture(scene);
}

static void capture_global(struct scene *scene) {
    CHECK(cuModuleGetGlobal(&scene->global, NULL, scene->module, "counter"));
    scene->graph = capture_uses_of_global(scene);
    scene->exec = instantiate(scene->graph);
}

/* A capture after a replay sees the global's new address, which the next replay moves again. */
static void capture_global_again(struct scene *scene) {
    run_both(scene);
    if (scene->other_exec) {
        run_exec(scene, scene->other_exec);
        CHECK(cuGraphExecDestroy(scene->other_exec));
        CHECK(cuGraphDestroy(scene->graph));
        scene->graph = scene->other_graph;
    }
    scene->other_graph = capture_uses_of_global(scene);
    scene->other_exec = instantiate(scene->other_graph);
}

const struct scenario captured_scenarios[] = {
    {"fork", capture_fork, run_both},
    {"exec_alone", capture_fork_and_drop_its_means, run},
    {"launch_attributes", capture_attributes, run_both},
    {"programmatic_launch", capture_programmatic_launch, run_both},
    {"large_shared_memory", capture_large_shared_memory, run_both},
    {"packed_parameters", capture_packed_parameters, run_both},
    {"library_kernels", capture_library_kernels, reuse_parameters},
    {"host_work", capture_host_work, run_both},
    {"memsets_and_copies", capture_memsets_and_copies, run_both},
    {"external_events", capture_external_events, run_between_events},
    {"timing_events", capture_timing, read_timing},
    {"extended_capture", capture_and_note_the_end, extend_by_capture},
    {"global", capture_global, capture_global_again},
    {0},
};
