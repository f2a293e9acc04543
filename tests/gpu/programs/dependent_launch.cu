// A captured chain of kernels that may each start before the last has ended, as inference engines
// launch theirs on Hopper. That gives the graph edge data and node attributes.
#include "stepper.h"

static __global__ void stir_early(const float *source, float *target) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    target[here()] = sinf(3 * source[here()] + source[(here() + SIDE + 1) % COUNT]);
}

int main() {
    cudaStream_t stream = new_stream();
    float *states[] = {new_state(stream), new_state(stream)};
    int major;
    CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t launch = {dim3(SIDE), dim3(SIDE), 0, stream, attributes, 0};
    if (major >= 9)
        launch.numAttrs = 2;

    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (unsigned i = 0; i < 8; i++)
        CHECK(cudaLaunchKernelEx(&launch, stir_early, states[i % 2], states[1 - i % 2]));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));
    CHECK(cudaGraphDestroy(graph));

    return drive(stream, states[0], [&](unsigned) { CHECK(cudaGraphLaunch(executable, stream)); });
}
