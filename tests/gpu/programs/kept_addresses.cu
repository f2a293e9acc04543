// A plan in device memory, which a kernel fills in once with the addresses of a global and of
// device functions. The host never sees either.
#include "stepper.h"

struct plan {
    float *momentum;
    float (*activations[2])(float);
};

static __device__ float momentum[COUNT];

static __device__ __noinline__ float wave(float x) {
    return sinf(7 * x);
}

static __device__ __noinline__ float ripple(float x) {
    return cosf(9 * x);
}

static __global__ void prepare(plan *made) {
    *made = {momentum, {wave, ripple}};
}

// Each element has an offset of its own, or all could settle into one short cycle.
static __global__ void follow(const plan *given, float *state, unsigned round) {
    float speed = given->momentum[here()] = given->momentum[here()] / 2 + state[here()];
    state[here()] = given->activations[round % 2](speed + (float)here() / COUNT);
}

int main() {
    cudaStream_t stream = new_stream();
    float *state = new_state(stream);
    plan *kept;
    CHECK(cudaMalloc(&kept, sizeof *kept));
    prepare<<<1, 1, 0, stream>>>(kept);

    return drive(stream, state,
                 [&](unsigned round) { follow<<<SIDE, SIDE, 0, stream>>>(kept, state, round); });
}
