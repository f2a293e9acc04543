#include "gpu.h"

#include <string.h>

void check_status(const char *file, int line, const char *call, CUresult status) {
    if (status != CUDA_SUCCESS)
        give_up(file, line, call, (int)status);
}

int name_length(const char *call) {
    return (int)strcspn(call, "(");
}

CUcontext open_gpu(void) {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    return context;
}

const char *image_path(const char *name) {
    return beside_program("images", name);
}

CUmodule load_kernels(void) {
    CUmodule module;
    CHECK(cuModuleLoad(&module, image_path("kernels.fatbin")));
    return module;
}

CUlibrary load_library(void) {
    CUlibrary library;
    CHECK(cuLibraryLoadFromFile(&library, image_path("kernels.fatbin"), NULL, NULL, 0, NULL, NULL,
                                0));
    return library;
}

CUfunction function_of(CUmodule module, const char *name) {
    CUfunction function;
    CHECK(cuModuleGetFunction(&function, module, name));
    return function;
}

CUdeviceptr allocate(size_t size) {
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, size));
    return address;
}

CUstream new_stream(void) {
    CUstream stream;
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

CUevent new_event(unsigned flags) {
    CUevent event;
    CHECK(cuEventCreate(&event, flags));
    return event;
}

void launch(CUfunction function, CUstream stream, void **arguments) {
    CHECK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL));
}

void launch_over(CUfunction function, CUstream stream, CUdeviceptr buffer, size_t size,
                 uint32_t seed) {
    uint64_t count = size / sizeof(uint32_t);
    CHECK(cuLaunchKernel(function, 64, 1, 1, 256, 1, 1, 0, stream,
                         ARGUMENTS(&buffer, &count, &seed), NULL));
}

void launch_slowly(CUfunction slow_fill, CUstream stream, CUdeviceptr buffer, size_t size,
                   uint32_t value) {
    uint64_t count = size / sizeof(uint32_t);
    uint32_t milliseconds = 50;
    CHECK(cuLaunchKernel(slow_fill, 1, 1, 1, 256, 1, 1, 0, stream,
                         ARGUMENTS(&buffer, &count, &value, &milliseconds), NULL));
}

uint32_t result_of(CUfunction function, CUstream stream) {
    CUdeviceptr out = allocate(sizeof(uint32_t));
    launch(function, stream, ARGUMENTS(&out));
    CHECK(cuStreamSynchronize(stream));
    uint32_t result = read_word(out);
    CHECK(cuMemFree(out));
    return result;
}

uint64_t digest_host(const void *bytes, size_t size) {
    const uint32_t *words = bytes;
    uint64_t digest = size;
    for (size_t i = 0; i < size / sizeof *words; i++) {
        digest = (digest ^ words[i]) * 0x9e3779b97f4a7c15;
        digest ^= digest >> 32;
    }
    return digest;
}

uint32_t read_word(CUdeviceptr address) {
    uint32_t word;
    CHECK(cuMemcpyDtoH(&word, address, sizeof word));
    return word;
}

uint64_t digest_device(CUdeviceptr address, size_t size) {
    AUTO_FREE void *copy = malloc(size);
    EXPECT(copy);
    CHECK(cuMemcpyDtoH(copy, address, size));
    return digest_host(copy, size);
}
