/* The blocks that cuMemAlloc hands out. One of GRANULE or more has a region to itself, since a
 * mapping cannot be partly freed. Smaller ones share regions of one granule. */
#pragma once

#include "shim/objects/arena.h"

/* A copy of what is known of an allocation, which another thread may free at any time. */
struct allocation_view {
    uint64_t start, size, id;
    bool sync_memops;
    CUcontext context;
};

/* Finds the live allocation that holds the address. */
bool allocation_find(uint64_t address, struct allocation_view *ret_view);

void allocation_set_sync_memops(uint64_t address, bool on);

/* Whether a copy from an address in the arena would leave its allocation. The driver would refuse
 * that in its own memory, but sees only the region here. */
bool allocation_overrun(uint64_t address, size_t size);

/* Finishes the frees that could not wait for the GPU when they were made. */
void allocations_sweep(void);

/* Works out which small ranges are free, after a stored log has been adopted. */
int allocations_adopt(void);
