// A pipeline with a stage on the host, which runs by turns from the stream and from a graph. The
// graph owns that stage's state, as a user object.
#include "stepper.h"

struct stage {
    float *pinned;
    unsigned noise;
};

static void add_noise(void *data) {
    stage *host = (stage *)data;
    for (unsigned i = 0; i < COUNT; i += SIDE) {
        host->noise = host->noise * 1664525 + 1013904223;
        host->pinned[i] += (host->noise >> 8) / 16777216.0f;
    }
}

// If this ran too soon, the next round would crash.
static void retire(void *data) {
    ((stage *)data)->pinned = nullptr;
}

int main() {
    cudaStream_t stream = new_stream();
    float *state = new_state(stream), *noisy = new_state(stream);
    static stage host;
    CHECK(cudaMallocHost(&host.pinned, BYTES));
    auto enqueue = [&] {
        CHECK(cudaMemcpyAsync(host.pinned, state, BYTES, cudaMemcpyDeviceToHost, stream));
        CHECK(cudaLaunchHostFunc(stream, add_noise, &host));
        CHECK(cudaMemcpyAsync(noisy, host.pinned, BYTES, cudaMemcpyHostToDevice, stream));
        stir<<<SIDE, SIDE, 0, stream>>>(noisy, state, 3);
    };

    cudaGraph_t graph;
    cudaUserObject_t owner;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue();
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaUserObjectCreate(&owner, &host, retire, 1, cudaUserObjectNoDestructorSync));
    CHECK(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove));
    CHECK(cudaGraphInstantiate(&executable, graph));
    CHECK(cudaGraphDestroy(graph));

    return drive(stream, state, [&](unsigned round) {
        if (round % 2)
            CHECK(cudaGraphLaunch(executable, stream));
        else
            enqueue();
    });
}
