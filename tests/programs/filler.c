/* Watches how much of the GPU is free, and takes it. */
#include "harness/gpu.h"

static size_t free_bytes(void) {
    size_t available, total;
    CHECK(cuMemGetInfo(&available, &total));
    return available;
}

static void measure(void) {
    report(free_bytes(), "free");
}

static void leave_only(void) {
    size_t spared = next_number();
    CUdeviceptr taken;
    for (size_t size = 64 * GIB; size >= 2 * MIB; size /= 2)
        while (free_bytes() >= spared + size && cuMemAlloc(&taken, size) == CUDA_SUCCESS)
            continue;
    measure();
}

int main(void) {
    open_gpu();
    return serve(COMMANDS({"measure", measure}, {"leave_only", leave_only}), NULL);
}
