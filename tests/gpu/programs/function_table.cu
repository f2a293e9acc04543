// Separately compiled code, in which a function pointer is an absolute address.
#include "stepper.h"

__device__ __noinline__ float wave(float x) {
    return sinf(7 * x);
}

__device__ __noinline__ float ripple(float x) {
    return cosf(9 * x);
}

__device__ float (*activations[2])(float) = {wave, ripple};

static __global__ void activate(float *state, unsigned round) {
    state[here()] = activations[round % 2](state[here()] + (float)here() / COUNT);
}

int main() {
    cudaStream_t stream = new_stream();
    float *state = new_state(stream);
    return drive(stream, state,
                 [&](unsigned round) { activate<<<SIDE, SIDE, 0, stream>>>(state, round); });
}
