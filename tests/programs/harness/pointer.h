/* Reports what the driver says of a block, in terms that do not differ between runs. */
#pragma once

#include "gpu.h"

void describe_pointer(const char *name, CUdeviceptr block);
