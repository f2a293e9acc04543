/* Frees a buffer that a queued kernel is about to write, and allocates again at once. */
#include "harness/gpu.h"

static CUfunction fill, slow_fill;
static CUstream slow, quick;

static void reuse(void) {
    size_t size = next_number();
    CUdeviceptr buffer = allocate(size);
    launch(slow_fill, slow,
           ARGUMENTS(&buffer, &(uint64_t){256}, &(uint32_t){0xdead}, &(uint32_t){100}));
    CHECK(cuMemFree(buffer));
    buffer = allocate(size);
    launch_over(fill, quick, buffer, size, 5);
    CHECK(cuStreamSynchronize(quick));
    uint64_t pattern = digest_device(buffer, size);
    CHECK(cuCtxSynchronize());
    EXPECT(digest_device(buffer, size) == pattern);
    report(pattern, "digest");
    CHECK(cuMemFree(buffer));
}

int main(void) {
    open_gpu();
    CUmodule module = load_kernels();
    fill = function_of(module, "fill");
    slow_fill = function_of(module, "slow_fill");
    slow = new_stream();
    quick = new_stream();
    return serve(COMMANDS({"reuse", reuse}), NULL);
}
