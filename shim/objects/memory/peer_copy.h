/* Without peer access, the driver copies between GPUs by address only what cuMemAlloc has made. The
 * arena is VMM memory, so such a copy has to name both contexts. */
#pragma once

#include "common/gpu/driver.h"

/* If the copy is one of those, makes it, and returns true. `stream` is NULL for one that has none,
 * and otherwise a real handle. */
bool peer_copy(CUdeviceptr to, CUdeviceptr from, size_t size, const CUstream *stream,
               CUresult *ret_status);
