/* Arrays, whose bytes lie row after row in host memory. */
#pragma once

#include "tests/driver/copy.h"

/* The same copy, with the host address of each array in its place. Checks that it fits. */
CUresult array_as_host(const CUDA_MEMCPY3D *shape, CUDA_MEMCPY3D *ret_shape);
