/* Managed memory. Its bytes are always the host's; only the count of where they are moves. */
#pragma once

#include "tests/driver/region.h"

/* For a kernel that touches the region. Needs access_lock, not the driver's. */
void managed_touch(const struct region *region, uint64_t address, uint64_t size, CUdevice device);

/* Moves what kernels have touched to their devices. */
void managed_follow_kernels(void);
