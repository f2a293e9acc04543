/* gpusnap_discard(). It zeroes the range there and then, since zero chunks are never stored. A
 * standing mark would also drop whatever a caching allocator later put at those addresses. */
#pragma once

#include <stddef.h>
#include <stdint.h>

int discard(uint64_t address, size_t size);
