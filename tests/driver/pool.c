/* How a pool takes memory from its device, and cuts it into blocks. */
#include "tests/driver/pool.h"

#include "tests/driver/gpus.h"
#include "tests/driver/queue.h"

#define ALIGNMENT 512
#define SLAB_STEP (32 * MIB)

struct slab {
    uint64_t start, size;
    struct backing *backing;
    struct slab *next;
};

static struct pool *all_pools;

struct pool *pool_new(CUdevice device, enum kind kind) {
    struct pool *pool = object_new(kind, sizeof *pool, NULL, NULL);
    pool->device = device;
    pool->access[device] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    for (size_t i = 0; i < COUNT_OF(pool->reuse_policies); i++)
        pool->reuse_policies[i] = 1;
    LL_PREPEND(all_pools, pool);
    return pool;
}

static void free_if_unused(struct pool *pool) {
    if (!pool->is_destroyed || pool->blocks)
        return;
    pool_trim(pool, 0);
    LL_DELETE(all_pools, pool);
    object_destroy(pool);
}

void pool_destroy(struct pool *pool) {
    object_retire_handle(&pool->object);
    pool->is_destroyed = true;
    free_if_unused(pool);
}

void pool_trim(struct pool *pool, uint64_t bytes_to_keep) {
    for (struct slab **link = &pool->slabs; *link;) {
        struct slab *slab = *link;
        if (pool->reserved - slab->size < bytes_to_keep ||
            region_overlapping(slab->start, slab->size)) {
            link = &slab->next;
            continue;
        }
        *link = slab->next;
        pool->reserved -= slab->size;
        addresses_release(slab->start, slab->size);
        backing_free(slab->backing);
        free(slab);
    }
}

void pools_release_excess(void) {
    for (struct pool *pool = all_pools; pool; pool = pool->next)
        pool_trim(pool, pool->release_threshold);
}

static CUresult grow(struct pool *pool, uint64_t size, struct slab **ret_slab) {
    struct slab slab = {.size = round_up(size, SLAB_STEP)};
    REQUIRE(!pool->max_size || pool->reserved + slab.size <= round_up(pool->max_size, SLAB_STEP),
            OUT_OF_MEMORY);
    CHECK(backing_new(pool->device, slab.size, &slab.backing));
    slab.start = addresses_reserve(0, slab.size, GRANULE);
    if (!slab.start) {
        backing_free(slab.backing);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *ret_slab = duplicate(&slab, sizeof slab);
    LL_APPEND(pool->slabs, *ret_slab);
    pool->reserved += slab.size;
    pool->reserved_high = MAX(pool->reserved_high, pool->reserved);
    return CUDA_SUCCESS;
}

/* The lowest address at which it fits, or 0. */
static uint64_t find_gap(const struct slab *slab, uint64_t size) {
    for (uint64_t start = slab->start; start + size <= slab->start + slab->size;) {
        const struct region *other = region_overlapping(start, size);
        if (!other)
            return start;
        start = round_up(other->start + other->size, ALIGNMENT);
    }
    return 0;
}

CUresult pool_block_new(struct pool *pool, uint64_t size, struct pool_block **ret_block) {
    REQUIRE(size <= gpus_host()->memory, OUT_OF_MEMORY);
    struct slab *slab = pool->slabs;
    while (slab && !find_gap(slab, size))
        slab = slab->next;
    if (!slab && grow(pool, size, &slab) != CUDA_SUCCESS) {
        pool_trim(pool, 0);
        CHECK(grow(pool, size, &slab));
    }

    struct pool_block *block = object_new(KIND_UNNAMED, sizeof *block, NULL, NULL);
    struct region *region = &block->region;
    region->kind = REGION_POOLED;
    region->device = pool->device;
    region->start = find_gap(slab, size);
    region->size = size;
    region->backing = slab->backing;
    region->mapping_start = slab->start;
    region->mapping_size = slab->size;
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        region->access[device] = pool->access[device];
    region_publish(region);
    block->pool = pool;
    block->holds = 1;
    DL_PREPEND(pool->blocks, block);
    return ANSWER(ret_block, block);
}

struct pool_block *pool_block_at(uint64_t start) {
    struct region *region = region_at(start);
    return region && region->kind == REGION_POOLED && region->start == start
               ? (struct pool_block *)region
               : NULL;
}

void pool_block_release(struct pool_block *block) {
    if (--block->holds)
        return;
    struct pool *pool = block->pool;
    region_withdraw(&block->region);
    DL_DELETE(pool->blocks, block);
    object_destroy(block);
    free_if_unused(pool);
}

void pool_block_set_allocated(struct pool_block *block, bool is_allocated) {
    struct pool *pool = block->pool;
    if (block->is_allocated == is_allocated)
        return;
    block->is_allocated = is_allocated;
    if (is_allocated) {
        block->holds++;
        block->freed_in = 0;
        pool->used += block->region.size;
        pool->used_high = MAX(pool->used_high, pool->used);
    } else {
        pool->used -= block->region.size;
        pool_block_release(block);
    }
}

static void release_pointed(void *block) {
    pool_block_release(*(struct pool_block **)block);
}

void pool_block_keep_until_done(struct pool_block *block, struct queue *queue) {
    block->holds++;
    queue_append(queue, work_finishing(release_pointed, &block, sizeof block));
}
