/* The fixed addresses from which cuMemAlloc is served, so that memory can come back where it was.
 * A region is a part of the arena with a VMM handle of its own. Pinned memory lies just after. */
#pragma once

#include "shim/objects/object.h"

#define BLOCK_ALIGNMENT 512 /* the driver's, for blocks and for pitches */

extern _Atomic uint64_t arena_start, arena_size;

static inline bool arena_holds(uint64_t address) {
    return address - arena_start < arena_size;
}

static inline bool arena_holds_pinned(uint64_t address) {
    return address - arena_start - arena_size < arena_size;
}

/* Reserves exactly this range, or fails with a sentence that starts with it. */
int addresses_reserve(uint64_t start, uint64_t size);

/* Reserves it on the first call. If that fails, says why once, and returns false ever after. */
bool arena_open(void);

/* `size` is a multiple of GRANULE. Destroy the region with object_remove(). It gets new memory
 * if `memory` is 0; otherwise that handle stays the caller's. */
CUresult region_create(CUdevice device, uint64_t size, CUmemGenericAllocationHandle memory,
                       struct object **ret_region);

/* Frees its memory for a suspend, and keeps its addresses. */
int region_tear_down(struct object *region);

/* The driver's handle for one of its own descriptors. */
int memory_import(int fd, CUmemGenericAllocationHandle *ret_memory);

/* Gives a torn-down region the memory that another process has exported. */
int region_import(struct object *region, int fd);

/* Takes over the descriptor that it was imported from, so that it can be exported after all. */
int region_keep_descriptor(struct object *region, int *fd);

/* Those would keep the memory for as long as a forked child lives. */
void regions_drop_descriptors_in_child(void);

bool region_is_exportable(const struct object *region);
int region_export(const struct object *region, int *ret_fd);

/* Moves imported memory, which cannot be exported again, into a copy that can. The GPU is idle, and
 * a context of it is current. Sets *ret_spoiled if it fails with the region unmapped. */
int region_make_own(struct object *region, bool *ret_spoiled);

/* Lets a peer reach a device's regions, present and future. */
CUresult arena_allow_peer(CUdevice device, CUdevice peer);

/* Whether it has had memory on more than one GPU; whether one of two reaches the other's. */
bool arena_spans_gpus(void);
bool arena_has_peer_access(CUdevice a, CUdevice b);

/* An address that is no region's, to serve as a handle. 0 if none is left. */
uint64_t arena_take_handle(void);
void arena_give_handle(uint64_t handle);

/* Addresses for pinned memory, in whole pages. 0 if none are left. */
uint64_t arena_take_pinned(uint64_t size);
void arena_give_pinned(uint64_t address, uint64_t size);

/* Works out which addresses are free, after a stored log has been adopted. */
int arena_adopt(void);
