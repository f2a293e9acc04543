/* A restored copy's device memory was imported from snapctl, and the driver will not export that
 * again. So before the first export, the process stops itself and copies it. */
#pragma once

#include "common/gpu/driver.h"

/* For a hook, which must look everything up again afterwards. Does it for the allocation at this
 * address, or with 0 for all of the program's VMM memory that may be exported. */
CUresult own_before_export(uint64_t address);
