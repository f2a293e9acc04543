/* The blocks that cuMemAlloc and the pools hand out, and those that are imported. */
#pragma once

#include "shim/objects/memory/arena.h"

/* A copy of what is known of an allocation, which another thread may free at any time. */
struct allocation_view {
    uint64_t start, size, id;
    bool sync_memops;
    bool is_imported;  /* from another process */
    CUcontext context; /* NULL if it is a pool's */
    CUmemoryPool pool;
};

/* The owner is a context or a pool. */
CUresult allocation_create(struct object *owner, CUdevice device, size_t size,
                           struct object **ret_allocation);

/* Hands a freed one out again, at a size with the same footprint. A failure ends it. */
CUresult allocation_reissue(struct object *allocation, size_t size);

/* Makes one of a part of another process's memory, which `region` maps. A failure ends the region.
 */
struct object *allocation_import(struct object *context, struct object *region, uint64_t offset,
                                 uint64_t size);

/* The live allocation that starts at the address. The program must not be freeing it. */
struct object *allocation_at(uint64_t address);

/* Finds the live allocation that holds the address. */
bool allocation_find(uint64_t address, struct allocation_view *ret_view);

void allocation_set_sync_memops(uint64_t address, bool on);

/* Whether a copy from an address in the arena would leave its allocation. The driver would refuse
 * that in its own memory, but sees only the region here. */
bool allocation_overrun(uint64_t address, size_t size);

/* Frees all that the program has freed, and that queued work or a pool has kept. */
void allocations_reclaim(void);

/* Works out which small ranges are free, after a stored log has been adopted. */
int allocations_adopt(void);
