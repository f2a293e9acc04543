/* Stream-ordered pools. Neither they nor their blocks belong to a context. */
#pragma once

#include "tests/driver/region.h"

struct pool {
    struct object object;
    CUdevice device;
    uint64_t max_size; /* or 0 */
    int reuse_policies[CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES + 1];
    uint64_t release_threshold, reserved, reserved_high, used, used_high;
    CUmemAccess_flags access[DEVICES_MAX];
    bool is_for_graphs, is_destroyed;
    struct slab *slabs;
    struct pool_block *blocks;
    struct pool *next;
};

/* Its memory is there while the program has it, a queued free has yet to run, or a node names it.
 */
struct pool_block {
    struct region region;
    struct pool *pool;
    unsigned holds;
    bool is_allocated;
    uint64_t freed_in; /* the id of a queue, in which it can be given out again at once */
    struct pool_block *prev, *next;
};

struct pool *pool_new(CUdevice device, enum kind kind);

/* It lasts, with no handle, until its blocks are gone. */
void pool_destroy(struct pool *pool);

/* Checks the properties of a pool or an allocation node. */
CUresult pool_check_properties(const CUmemPoolProps *properties);

struct pool *pool_current(CUdevice device);
struct pool *pool_for_graphs(CUdevice device);

void pool_trim(struct pool *pool, uint64_t bytes_to_keep);

/* For calls that synchronise: each pool gives back what it has above its threshold. */
void pools_release_excess(void);

/* The caller holds the new block, which is not yet allocated. */
CUresult pool_block_new(struct pool *pool, uint64_t size, struct pool_block **ret_block);
struct pool_block *pool_block_at(uint64_t start);
void pool_block_release(struct pool_block *block);

/* Being allocated is one hold, so this can end the block. */
void pool_block_set_allocated(struct pool_block *block, bool is_allocated);

/* Holds the block until the work that the queue has now is done or dropped. */
struct queue;
void pool_block_keep_until_done(struct pool_block *block, struct queue *queue);
