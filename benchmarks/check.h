/* A measurement that meets an error ends its process, with a message. */
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <err.h>

#define CHECK(call) check(call, #call)

static inline void check(CUresult result, const char *call) {
    if (result != CUDA_SUCCESS)
        errx(1, "%s failed with status %d", call, result);
}

/* For the results of dlopen and dlsym. */
static inline void *found(void *result) {
    if (!result)
        errx(1, "%s", dlerror());
    return result;
}
