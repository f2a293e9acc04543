/* These tests run in the folder of the kernels' images, each in a process of its own. */
#pragma once

#include <criterion/criterion.h>
#include <cuda.h>
#include <string.h>

#include "common/base/util.h"

#define EXPECT(status, call)                                                                       \
    do {                                                                                           \
        CUresult got_ = (call);                                                                    \
        cr_assert_eq(got_, status, "%s gave %d", #call, got_);                                     \
    } while (0)

#define OK(call) EXPECT(CUDA_SUCCESS, call)
#define FAILS(error, call) EXPECT(CUDA_ERROR_##error, call)

#define LAUNCH(name, stream, ...) launch(name, stream, (void *[]){__VA_ARGS__})

extern CUcontext context;
extern CUmodule module;

/* Makes the primary context current, and loads the test kernels into it. */
void start(void);

CUresult launch(const char *name, CUstream stream, void **parameters);
CUdeviceptr allocate(size_t size);
CUstream new_stream(unsigned flags);
uint32_t word_at(CUdeviceptr address);
size_t free_memory(void);

/* Keeps the stream busy until the returned flag is set. */
volatile int *hold(CUstream stream);
