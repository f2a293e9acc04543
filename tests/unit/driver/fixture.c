#include "tests/unit/driver/fixture.h"

CUcontext context;
CUmodule module;

void start(void) {
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoad(&module, "kernels.cubin"));
}

CUresult launch(const char *name, CUstream stream, void **parameters) {
    CUfunction function;
    OK(cuModuleGetFunction(&function, module, name));
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL);
}

CUdeviceptr allocate(size_t size) {
    CUdeviceptr address;
    OK(cuMemAlloc(&address, size));
    return address;
}

CUstream new_stream(unsigned flags) {
    CUstream stream;
    OK(cuStreamCreate(&stream, flags));
    return stream;
}

uint32_t word_at(CUdeviceptr address) {
    uint32_t word;
    OK(cuMemcpyDtoH(&word, address, sizeof word));
    return word;
}

size_t free_memory(void) {
    size_t left, total;
    OK(cuMemGetInfo(&left, &total));
    return left;
}

volatile int *hold(CUstream stream) {
    void *flag;
    OK(cuMemAllocHost(&flag, sizeof(int)));
    *(int *)flag = 0;
    OK(LAUNCH("spin", stream, &flag));
    return flag;
}
