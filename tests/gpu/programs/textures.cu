// Advection between two CUDA arrays, read through filtering textures and written through surfaces.
// Only the arrays carry the field from one round to the next.
#include "stepper.h"

struct field {
    cudaArray_t array;
    cudaTextureObject_t texture;
    cudaSurfaceObject_t surface;
};

static __global__ void advect(cudaTextureObject_t source, cudaSurfaceObject_t target) {
    float u = (threadIdx.x + 0.5f) / SIDE, v = (blockIdx.x + 0.5f) / SIDE;
    float speed = tex2D<float>(source, u, v);
    float carried = tex2D<float>(source, u + 0.03f * speed, v + 0.011f);
    surf2Dwrite(sinf(3 * carried + speed), target, threadIdx.x * sizeof(float), blockIdx.x);
}

static field new_field() {
    field made;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    CHECK(cudaMallocArray(&made.array, &format, SIDE, SIDE, cudaArraySurfaceLoadStore));
    cudaResourceDesc resource = {};
    resource.resType = cudaResourceTypeArray;
    resource.res.array.array = made.array;
    cudaTextureDesc sampling = {};
    sampling.addressMode[0] = sampling.addressMode[1] = cudaAddressModeWrap;
    sampling.filterMode = cudaFilterModeLinear;
    sampling.normalizedCoords = 1;
    CHECK(cudaCreateTextureObject(&made.texture, &resource, &sampling, nullptr));
    CHECK(cudaCreateSurfaceObject(&made.surface, &resource));
    return made;
}

int main() {
    constexpr size_t ROW = SIDE * sizeof(float);
    cudaStream_t stream = new_stream();
    float *state = new_state(stream);
    field fields[] = {new_field(), new_field()};
    CHECK(cudaMemcpy2DToArrayAsync(fields[0].array, 0, 0, state, ROW, ROW, SIDE,
                                   cudaMemcpyDeviceToDevice, stream));

    return drive(stream, state, [&](unsigned round) {
        const field &source = fields[round % 2], &target = fields[1 - round % 2];
        advect<<<SIDE, SIDE, 0, stream>>>(source.texture, target.surface);
        CHECK(cudaMemcpy2DFromArrayAsync(state, ROW, target.array, 0, 0, ROW, SIDE,
                                         cudaMemcpyDeviceToDevice, stream));
    });
}
