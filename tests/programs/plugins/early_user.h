/* A library that uses the GPU from its constructor, which runs before a preloaded library's. */
#pragma once

#include <cuda.h>

#define EARLY_SIZE 300000

/* 0 if any call failed. */
__attribute__((visibility("default"))) CUdeviceptr early_buffer(void);
