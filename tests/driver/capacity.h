/* How much of each device's memory is taken, here and by processes that share the device file. */
#pragma once

#include "tests/driver/core.h"

CUresult capacity_take(CUdevice device, uint64_t size);
void capacity_return(CUdevice device, uint64_t size);
uint64_t capacity_left(CUdevice device);
