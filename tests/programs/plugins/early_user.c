#include "early_user.h"

#include <dlfcn.h>

static CUdeviceptr buffer;

__attribute__((constructor)) static void use_gpu(void) {
    __typeof__(cuInit) *init = dlsym(RTLD_DEFAULT, "cuInit");
    CUcontext context;
    if (!dlsym(RTLD_NEXT, "getpid") || !init || init(0) || cuDevicePrimaryCtxRetain(&context, 0) ||
        cuCtxSetCurrent(context) || cuMemAlloc(&buffer, EARLY_SIZE) ||
        cuMemsetD8(buffer, 0x42, EARLY_SIZE))
        buffer = 0;
}

CUdeviceptr early_buffer(void) {
    return buffer;
}
