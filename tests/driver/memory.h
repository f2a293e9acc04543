#pragma once

#include "tests/driver/region.h"

/* Device memory that lives until it, or the context, is destroyed. `size` is not 0. */
CUresult memory_allocate(struct context *context, enum region_kind kind, uint64_t size,
                         struct region **ret_region);

/* Waits for the work of the region's context, as the real driver does, and then destroys the
 * region that starts at `address`. `kinds` has a bit for each kind that it may be. */
CUresult memory_free(uint64_t address, unsigned kinds);

/* For an allocation that is being freed, and has an IPC handle. */
void memory_end_export(struct region *region);

/* Says which reservation holds the address. Leaves the outputs alone if none does. */
bool reservation_find(uint64_t address, uint64_t *ret_start, uint64_t *ret_size);

/* The handle types that a mapping's memory can be exported as, and whether RDMA can reach it. */
const CUmemAllocationProp *mapping_properties(const struct region *region);
