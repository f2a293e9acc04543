/* Captures a graph over several commands, so that a test can act in the middle. */
#include "harness/gpu.h"

#define SIZE (128 * KIB)

static CUfunction mix;
static CUstream stream;
static CUdeviceptr buffer;

static void add_launch(void) {
    launch_over(mix, stream, buffer, SIZE, 1);
}

static void begin(void) {
    CHECK(cuStreamBeginCapture(stream, next_number()));
    add_launch();
}

static void end_and_run(void) {
    CUgraph graph;
    CUgraphExec runnable;
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&runnable, graph, 0));
    CHECK(cuGraphLaunch(runnable, stream));
    CHECK(cuStreamSynchronize(stream));
    CHECK(cuGraphExecDestroy(runnable));
    CHECK(cuGraphDestroy(graph));
    report(digest_device(buffer, SIZE), "digest");
}

/* A capture ends with its context, even on a stream that the program never made. */
static void abandon(void) {
    CHECK(cuStreamBeginCapture(CU_STREAM_PER_THREAD, CU_STREAM_CAPTURE_MODE_RELAXED));
    CHECK(cuDevicePrimaryCtxReset(0));
    open_gpu();
}

int main(void) {
    open_gpu();
    mix = function_of(load_kernels(), "mix");
    stream = new_stream();
    buffer = allocate(SIZE);
    CHECK(cuMemsetD8(buffer, 3, SIZE));
    CHECK(cuCtxSynchronize());
    return serve(COMMANDS({"begin", begin}, {"abandon", abandon}, {"add_launch", add_launch},
                          {"end_and_run", end_and_run}),
                 NULL);
}
