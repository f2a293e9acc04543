/* Short forms of the driver calls that most test programs make. Each ends the program if it fails.
 */
#pragma once

#include <cuda.h>

#include "dialogue.h"

#define CHECK(call) check_status(__FILE__, __LINE__, #call, call)

/* Reports a call's status under the call's own text. */
#define REPORT_STATUS(call) report(call, "%d: %.*s", __LINE__, name_length(#call), #call)

/* Reports a call's status, and is true if it succeeded. */
#define TRIED(call) (SAY(call) == CUDA_SUCCESS)

#define ARGUMENTS(...) ((void *[]){__VA_ARGS__})

void check_status(const char *file, int line, const char *call, CUresult status);
int name_length(const char *call);

/* Starts the driver, and makes the first device's primary context current. */
CUcontext open_gpu(void);

const char *image_path(const char *name);
CUmodule load_kernels(void);
CUlibrary load_library(void);
CUfunction function_of(CUmodule module, const char *name);

CUdeviceptr allocate(size_t size);
CUstream new_stream(void);
CUevent new_event(unsigned flags);

/* Launches one thread. */
void launch(CUfunction function, CUstream stream, void **arguments);

/* Launches `fill` or `mix` over a buffer. */
void launch_over(CUfunction function, CUstream stream, CUdeviceptr buffer, size_t size,
                 uint32_t seed);

/* Launches `slow_fill`, which waits long enough for work that is wrongly ordered to overtake it. */
void launch_slowly(CUfunction slow_fill, CUstream stream, CUdeviceptr buffer, size_t size,
                   uint32_t value);

/* Runs a kernel that takes only a pointer to its result, and returns the result. */
uint32_t result_of(CUfunction function, CUstream stream);

uint64_t digest_host(const void *bytes, size_t size);

/* These read on the default stream, so they do not wait for a non-blocking one. */
uint32_t read_word(CUdeviceptr address);
uint64_t digest_device(CUdeviceptr address, size_t size);
