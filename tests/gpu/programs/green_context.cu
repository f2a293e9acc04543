// Half of each round runs on a few multiprocessors, in a green context, and half on the whole GPU.
#include <cuda.h>

#include "stepper.h"

// The runtime has no calls for green contexts, and this way needs no libcuda to link.
#define DRIVER(name) ((decltype(&name))entry_point(#name))

static void *entry_point(const char *name) {
    void *function;
    cudaDriverEntryPointQueryResult found;
    CHECK(cudaGetDriverEntryPointByVersion(name, &function, 12050, cudaEnableDefault, &found));
    CHECK(found);
    return function;
}

static cudaStream_t new_green_stream() {
    CUdevResource all = {}, few = {};
    CUdevResourceDesc description;
    CUgreenCtx context;
    CUstream stream;
    unsigned groups = 1;
    CHECK(DRIVER(cuDeviceGetDevResource)(0, &all, CU_DEV_RESOURCE_TYPE_SM));
    CHECK(DRIVER(cuDevSmResourceSplitByCount)(&few, &groups, &all, nullptr, 0, 16));
    CHECK(DRIVER(cuDevResourceGenerateDesc)(&description, &few, 1));
    CHECK(DRIVER(cuGreenCtxCreate)(&context, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    CHECK(DRIVER(cuGreenCtxStreamCreate)(&stream, context, CU_STREAM_NON_BLOCKING, 0));
    return stream;
}

int main() {
    cudaStream_t stream = new_stream();
    float *state = new_state(stream), *halfway = new_state(stream);
    cudaStream_t green = new_green_stream();
    cudaEvent_t ready;
    CHECK(cudaEventCreateWithFlags(&ready, cudaEventDisableTiming));

    return drive(stream, state, [&](unsigned) {
        CHECK(cudaEventRecord(ready, stream));
        CHECK(cudaStreamWaitEvent(green, ready));
        stir<<<SIDE, SIDE, 0, green>>>(state, halfway, 3);
        CHECK(cudaStreamSynchronize(green));
        stir<<<SIDE, SIDE, 0, stream>>>(halfway, state, 4);
    });
}
