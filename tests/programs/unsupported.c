/* The workload, beside one thing that some engine or driver cannot carry. A command makes the
 * thing, `use` reports on it, and `release` ends it. */
#include "harness/workload.h"

#define SIZE (2 * MIB)

static CUdeviceptr memory;
static CUarray array;
static CUgraphExec graph;
static void (*release_held)(void);

static void hold_memory(void (*release_memory)(void)) {
    CHECK(cuMemsetD32(memory, 0xfeed, SIZE / sizeof(uint32_t)));
    release_held = release_memory;
}

static void free_memory(void) {
    CHECK(cuMemFree(memory));
}

static void managed(void) {
    CHECK(cuMemAllocManaged(&memory, SIZE, CU_MEM_ATTACH_GLOBAL));
    hold_memory(free_memory);
}

static void pool(void) {
    CHECK(cuMemAllocAsync(&memory, SIZE, NULL));
    hold_memory(free_memory);
}

static void destroy_array(void) {
    CHECK(cuArrayDestroy(array));
}

static void make_array(void) {
    const CUDA_ARRAY_DESCRIPTOR shape = {
        .Width = 64, .Height = 64, .Format = CU_AD_FORMAT_FLOAT, .NumChannels = 1};
    CHECK(cuArrayCreate(&array, &shape));
    release_held = destroy_array;
}

static void destroy_graph(void) {
    CHECK(cuGraphExecDestroy(graph));
}

static void make_graph(void) {
    CUfunction mix = function_of(load_kernels(), "mix");
    CUstream stream = new_stream();
    CUgraph captured;
    memory = allocate(SIZE);
    hold_memory(destroy_graph);
    CHECK(cuCtxSynchronize());
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch_over(mix, stream, memory, SIZE, 1);
    CHECK(cuStreamEndCapture(stream, &captured));
    CHECK(cuGraphInstantiate(&graph, captured, 0));
    CHECK(cuGraphDestroy(captured));
}

static void device_heap(void) {
    CUmodule module;
    CUdeviceptr out = allocate(sizeof(void *));
    CHECK(cuModuleLoad(&module, image_path("heap.fatbin")));
    launch(function_of(module, "use_heap"), NULL, ARGUMENTS(&out));
    CHECK(cuCtxSynchronize());
}

static void newer_entry_point(void) {
    CUresult (*future_feature)(int *);
    int answer = 0;
    CHECK(cuGetProcAddress("cuFutureFeature", (void **)&future_feature, CUDA_VERSION, 0, NULL));
    EXPECT(future_feature);
    CHECK(future_feature(&answer));
    report(answer, "answer");
}

static void second_gpu(void) {
    CUcontext context;
    CHECK(cuCtxCreate(&context, NULL, 0, 1));
    allocate(SIZE);
    CHECK(cuCtxPopCurrent(&context));
}

static void idle_second_gpu(void) {
    CUcontext idle;
    CHECK(cuDevicePrimaryCtxRetain(&idle, 1));
}

static void use(void) {
    if (graph)
        CHECK(cuGraphLaunch(graph, NULL));
    if (memory)
        report(digest_device(memory, SIZE), "digest");
}

static void release(void) {
    release_held();
}

int main(void) {
    workload_open();
    return serve(COMMANDS({"managed", managed}, {"pool", pool},
                          {"idle_second_gpu", idle_second_gpu}, {"array", make_array},
                          {"graph", make_graph}, {"device_heap", device_heap},
                          {"newer_entry_point", newer_entry_point}, {"second_gpu", second_gpu},
                          {"use", use}, {"release", release}),
                 workload_commands);
}
