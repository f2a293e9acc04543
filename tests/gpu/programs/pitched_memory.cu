// A stencil with a halo in pitched memory, which also reads earlier planes from a pitched volume.
#include "stepper.h"

constexpr unsigned PADDED = SIDE + 2, PLANES = 4;

static __global__ void relax(const char *grid, size_t pitch, cudaPitchedPtr past, unsigned plane,
                             float *state) {
    auto at = [&](unsigned down, unsigned across) {
        return ((const float *)(grid + (blockIdx.x + down) * pitch))[threadIdx.x + across];
    };
    float *old = (float *)((char *)past.ptr + (plane * SIDE + blockIdx.x) * past.pitch);
    state[here()] = sinf(at(0, 1) + 2 * at(2, 1) + 3 * at(1, 0) + at(1, 2) + old[threadIdx.x]);
    old[threadIdx.x] = at(1, 1);
}

int main() {
    constexpr size_t ROW = SIDE * sizeof(float);
    cudaStream_t stream = new_stream();
    float *state = new_state(stream);
    char *grid;
    size_t pitch;
    CHECK(cudaMallocPitch(&grid, &pitch, PADDED * sizeof(float), PADDED));
    CHECK(cudaMemset2DAsync(grid, pitch, 0x3f, PADDED * sizeof(float), PADDED, stream));
    cudaPitchedPtr past;
    cudaExtent extent = make_cudaExtent(ROW, SIDE, PLANES);
    CHECK(cudaMalloc3D(&past, extent));
    CHECK(cudaMemset3DAsync(past, 0, extent, stream));

    return drive(stream, state, [&](unsigned round) {
        CHECK(cudaMemcpy2DAsync(grid + pitch + sizeof(float), pitch, state, ROW, ROW, SIDE,
                                cudaMemcpyDeviceToDevice, stream));
        relax<<<SIDE, SIDE, 0, stream>>>(grid, pitch, past, round % PLANES, state);
    });
}
