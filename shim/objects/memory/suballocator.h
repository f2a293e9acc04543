/* Where in the arena a block goes. A mapping cannot be partly freed, so a large block has a region
 * to itself. Small ones share regions of one granule. A pool's share larger ones, since the driver
 * does not round those up to granules. */
#pragma once

#include "shim/objects/memory/arena.h"

/* How much of the arena a pool's block of this size takes. */
uint64_t suballocator_footprint(uint64_t size);

/* Fills in the draft's address and region, from its size and owner. */
CUresult suballocator_find(struct object *draft, CUdevice device);

/* Returns whether that leaves its region empty. */
bool suballocator_vacate(const struct object *allocation);

/* Works out what is free around these, which are in order of address. */
int suballocator_adopt(struct object *const *allocations, size_t count);
