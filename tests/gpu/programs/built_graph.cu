// A graph that is built node by node, with a child. Its executable is changed in the three ways
// that there are, and each change lasts for some rounds.
#include "stepper.h"

constexpr unsigned BINS = 16;

static __global__ void count(const float *state, unsigned *bins) {
    atomicAdd(&bins[__float_as_uint(state[here()]) % BINS], 1);
}

static __global__ void weigh(float *state, const unsigned *bins) {
    state[here()] += (float)bins[here() % BINS] / COUNT;
}

static cudaKernelNodeParams launch_of(void *kernel, void **arguments) {
    return {kernel, dim3(SIDE), dim3(SIDE), 0, arguments, nullptr};
}

static cudaGraph_t new_histogram(float *state, unsigned *bins) {
    cudaGraph_t graph;
    cudaGraphNode_t clear, counting;
    cudaMemsetParams zeros = {bins, 0, 0, sizeof *bins, BINS, 1};
    void *arguments[] = {&state, &bins};
    cudaKernelNodeParams launch = launch_of((void *)count, arguments);
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddMemsetNode(&clear, graph, nullptr, 0, &zeros));
    CHECK(cudaGraphAddKernelNode(&counting, graph, &clear, 1, &launch));
    return graph;
}

int main() {
    cudaStream_t stream = new_stream();
    float *state = new_state(stream), *copy = new_state(stream), gain = 3;
    unsigned *bins;
    CHECK(cudaMalloc(&bins, BINS * sizeof *bins));

    void *stir_arguments[] = {&copy, &state, &gain}, *weigh_arguments[] = {&state, &bins};
    cudaKernelNodeParams stir_launch = launch_of((void *)stir, stir_arguments);
    cudaKernelNodeParams weigh_launch = launch_of((void *)weigh, weigh_arguments);
    cudaGraph_t graph, histogram = new_histogram(state, bins);
    cudaGraphNode_t roots[2], stirring, weighing;
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddChildGraphNode(&roots[0], graph, nullptr, 0, histogram));
    CHECK(cudaGraphDestroy(histogram));
    CHECK(cudaGraphAddMemcpyNode1D(&roots[1], graph, nullptr, 0, copy, state, BYTES,
                                   cudaMemcpyDeviceToDevice));
    CHECK(cudaGraphAddKernelNode(&stirring, graph, roots, 2, &stir_launch));
    CHECK(cudaGraphAddKernelNode(&weighing, graph, &stirring, 1, &weigh_launch));
    cudaGraphExec_t executable;
    CHECK(cudaGraphInstantiate(&executable, graph));

    return drive(stream, state, [&](unsigned round) {
        gain = 3 + round % 101 / 100.0f;
        if (round % 4 == 2)
            CHECK(cudaGraphExecKernelNodeSetParams(executable, stirring, &stir_launch));
        if (round % 5 == 1)
            CHECK(cudaGraphNodeSetEnabled(executable, weighing, round % 2 == 0));
        if (round % 7 == 5) {
            cudaGraphExecUpdateResultInfo outcome;
            CHECK(cudaGraphKernelNodeSetParams(stirring, &stir_launch));
            CHECK(cudaGraphExecUpdate(executable, graph, &outcome));
        }
        CHECK(cudaGraphLaunch(executable, stream));
    });
}
