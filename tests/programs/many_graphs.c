/* Many instantiated graphs, as an inference server has, of which each request uses one. */
#include "harness/gpu.h"

#define GRAPHS 40
#define NODES 20
#define SIZE (4 * KIB)
#define SHARED_LIMIT CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
#define SHARED_BYTES (60 * 1024)

static CUgraphExec execs[GRAPHS];
static CUmodule module;
static CUfunction mix, use_shared;
static CUdeviceptr buffer;
static CUevent older_event;
static CUstream stream;

static void launch_shared(void) {
    CHECK(cuLaunchKernel(use_shared, 1, 1, 1, 1, 1, 1, SHARED_BYTES, stream,
                         ARGUMENTS(&(CUdeviceptr){buffer + SIZE}), NULL));
}

static CUgraphExec capture(uint32_t seed) {
    CUgraph graph;
    CUgraphExec exec;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch_shared();
    for (uint32_t i = 1; i < NODES; i++)
        launch_over(mix, stream, buffer, SIZE, seed + i);
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    CHECK(cuGraphDestroy(graph));
    return exec;
}

static void run(size_t index) {
    CHECK(cuGraphLaunch(execs[index], stream));
    CHECK(cuStreamSynchronize(stream));
    report(digest_device(buffer, SIZE), "after %zu", index);
}

static void step(void) {
    for (size_t i = GRAPHS; i-- > 0;)
        run(i);
}

/* The kinds of call that vLLM makes for a request. */
static void request(void) {
    CHECK(cuFuncSetAttribute(use_shared, SHARED_LIMIT, SHARED_BYTES));
    CHECK(cuEventDestroy(older_event));
    older_event = new_event(CU_EVENT_DISABLE_TIMING);
    CHECK(cuEventRecord(older_event, stream));
    CHECK(cuFuncSetAttribute(function_of(load_kernels(), "use_shared"), SHARED_LIMIT, 1024));
    allocate(SIZE);
    run(next_number());
}

static void lower_limit(void) {
    CHECK(cuFuncSetAttribute(use_shared, SHARED_LIMIT, 1024));
}

/* Of a kernel that no instantiated graph has. */
static void keep_plain_graph(void) {
    CUgraph graph;
    use_shared = function_of(load_kernels(), "use_shared");
    CHECK(cuFuncSetAttribute(use_shared, SHARED_LIMIT, SHARED_BYTES));
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch_shared();
    CHECK(cuStreamEndCapture(stream, &graph));
}

static void unload(void) {
    CHECK(cuModuleUnload(module));
}

static void take_all_memory(void) {
    for (CUdeviceptr taken; cuMemAlloc(&taken, 2 * MIB) == CUDA_SUCCESS;)
        continue;
}

int main(void) {
    open_gpu();
    module = load_kernels();
    mix = function_of(module, "mix");
    use_shared = function_of(module, "use_shared");
    CHECK(cuFuncSetAttribute(use_shared, SHARED_LIMIT, SHARED_BYTES));
    buffer = allocate(2 * SIZE);
    CHECK(cuMemsetD8(buffer, 0, 2 * SIZE));
    CHECK(cuCtxSynchronize());
    stream = new_stream();
    older_event = new_event(CU_EVENT_DISABLE_TIMING);
    for (uint32_t i = 0; i < GRAPHS; i++)
        execs[i] = capture(i * NODES);
    return serve(COMMANDS({"step", step}, {"request", request}, {"lower_limit", lower_limit},
                          {"keep_plain_graph", keep_plain_graph}, {"unload", unload},
                          {"take_all_memory", take_all_memory}),
                 NULL);
}
