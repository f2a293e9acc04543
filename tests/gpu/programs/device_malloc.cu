// Each block keeps a list of its recent rows on the device's heap, by malloc and free in a kernel.
#include "stepper.h"

constexpr unsigned KEPT = 4;

struct row {
    row *older;
    float values[SIDE];
};

static __global__ void remember(float *state, row **lists) {
    __shared__ row *newest;
    if (threadIdx.x == 0) {
        newest = (row *)malloc(sizeof(row));
        if (!newest)
            __trap();
        newest->older = lists[blockIdx.x];
        lists[blockIdx.x] = newest;
        row *last = newest;
        for (unsigned i = 1; i < KEPT && last->older; i++)
            last = last->older;
        free(last->older);
        last->older = nullptr;
    }
    __syncthreads();
    float total = newest->values[threadIdx.x] = state[here()];
    for (const row *each = newest->older; each; each = each->older)
        total += each->values[(threadIdx.x + 1) % SIDE];
    state[here()] = sinf(3 * total);
}

int main() {
    CHECK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 16 << 20));
    cudaStream_t stream = new_stream();
    float *state = new_state(stream);
    row **lists;
    CHECK(cudaMalloc(&lists, SIDE * sizeof *lists));
    CHECK(cudaMemsetAsync(lists, 0, SIDE * sizeof *lists, stream));

    return drive(stream, state,
                 [&](unsigned) { remember<<<SIDE, SIDE, 0, stream>>>(state, lists); });
}
