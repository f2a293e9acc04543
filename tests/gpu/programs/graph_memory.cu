// A captured graph that allocates and frees its own scratch, beside a block from a created pool.
#include "stepper.h"

int main() {
    cudaStream_t stream = new_stream();
    cudaMemPool_t pool;
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    uint64_t keep_all = UINT64_MAX;
    CHECK(cudaMemPoolCreate(&pool, &properties));
    CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
    float *state, *scratch;
    CHECK(cudaMallocFromPoolAsync(&state, BYTES, pool, stream));
    seed<<<SIDE, SIDE, 0, stream>>>(state);

    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaMallocAsync(&scratch, BYTES, stream));
    stir<<<SIDE, SIDE, 0, stream>>>(state, scratch, 3);
    stir<<<SIDE, SIDE, 0, stream>>>(scratch, state, 4);
    CHECK(cudaFreeAsync(scratch, stream));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));

    return drive(stream, state, [&](unsigned) { CHECK(cudaGraphLaunch(executable, stream)); });
}
