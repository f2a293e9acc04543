/* Device memory: cuMemAlloc and arrays. */
#include "tests/driver/memory.h"

#include "tests/driver/capacity.h"
#include "tests/driver/capture.h"
#include "tests/driver/gpus.h"
#include "tests/driver/pool.h"

#define ALIGNMENT 512

/* One large allocation, or a granule that small ones fill from start to end. */
struct block {
    uint64_t start, size, used;
    unsigned live;
    struct backing *backing;
};

static CUresult block_new(CUdevice device, uint64_t size, struct block **ret_block) {
    struct block block = {.size = round_up(size, GRANULE)};
    CHECK(backing_new(device, block.size, &block.backing));
    block.start = addresses_reserve(0, block.size, GRANULE);
    if (!block.start) {
        backing_free(block.backing);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *ret_block = duplicate(&block, sizeof block);
    return CUDA_SUCCESS;
}

static CUresult find_room(struct context *context, uint64_t size, struct block **ret_block) {
    if (size > GRANULE / 2)
        return block_new(context->device, size, ret_block);
    if (!context->open_block || context->open_block->used + size > GRANULE) {
        CHECK(block_new(context->device, GRANULE, &context->open_block));
        /* So that a rebuilt context's globals move, even if the system repeats an address. */
        context->open_block->used = (context->generation - 1) % 64 * 16 * KIB;
    }
    *ret_block = context->open_block;
    return CUDA_SUCCESS;
}

static void allocation_finish(void *object) {
    struct region *region = object;
    struct block *block = region->owner;
    region_withdraw(region);
    if (region->ticket)
        memory_end_export(region);
    if (region->start + round_up(region->size, ALIGNMENT) == block->start + block->used)
        block->used = region->start - block->start;
    if (--block->live)
        return;
    if (region->object.context->open_block == block)
        region->object.context->open_block = NULL;
    addresses_release(block->start, block->size);
    backing_free(block->backing);
    free(block);
}

CUresult memory_allocate(struct context *context, enum region_kind kind, uint64_t size,
                         struct region **ret_region) {
    REQUIRE(size <= gpus_host()->memory, OUT_OF_MEMORY);
    struct block *block;
    CHECK(find_room(context, size, &block));

    struct region *region = object_new(KIND_UNNAMED, sizeof *region, context, allocation_finish);
    region->kind = kind;
    region->device = context->device;
    region->start = block->start + block->used;
    region->size = size;
    region->backing = block->backing;
    region->mapping_start = block->start;
    region->mapping_size = block->size;
    region->owner = block;
    region_publish(region);
    block->used += round_up(size, ALIGNMENT);
    block->live++;
    *ret_region = region;
    return CUDA_SUCCESS;
}

static struct region *find_start(uint64_t address, unsigned kinds) {
    struct region *region = region_at(address);
    return region && region->start == address && kinds & 1U << region->kind ? region : NULL;
}

CUresult memory_free(uint64_t address, unsigned kinds) {
    CHECK(capture_forbid_unsafe_call());
    struct region *region = find_start(address, kinds);
    REQUIRE(region, INVALID_VALUE);
    uint64_t id = region->object.id;
    mark_wait(mark_of_context(region->object.context));

    region = find_start(address, kinds);
    REQUIRE(region && region->object.id == id, INVALID_VALUE);
    CHECK(context_check(region->object.context));
    object_destroy(region);
    return CUDA_SUCCESS;
}

static CUresult give_address(struct context *context, uint64_t size, CUdeviceptr *ret_address) {
    CHECK(ANSWER(ret_address, 0));
    REQUIRE(size, INVALID_VALUE);
    struct region *region;
    CHECK(memory_allocate(context, REGION_ALLOCATED, size, &region));
    return ANSWER(ret_address, region->start);
}

CUresult cuMemAlloc_v2(CUdeviceptr *ret_address, size_t size) {
    ENTER_CONTEXT(context);
    CHECK(capture_forbid_unsafe_call());
    return give_address(context, size, ret_address);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *ret_address, size_t *ret_pitch, size_t width,
                            size_t height, unsigned element_size) {
    ENTER_CONTEXT(context);
    CHECK(capture_forbid_unsafe_call());
    REQUIRE(element_size == 4 || element_size == 8 || element_size == 16, INVALID_VALUE);
    CHECK(ANSWER(ret_pitch, round_up(width, ALIGNMENT)));
    size_t size;
    REQUIRE(!__builtin_mul_overflow(*ret_pitch, height, &size), OUT_OF_MEMORY);
    return give_address(context, size, ret_address);
}

/* This does not wait, but a real pool keeps its memory mapped, so queued work does not fault. */
static CUresult free_pooled(struct pool_block *block) {
    CHECK(capture_forbid_unsafe_call());
    struct context *context;
    if (context_find_any(NULL, &context) == CUDA_SUCCESS &&
        !mark_is_reached(mark_of_context(context))) {
        struct queue *aside = queue_new(context, QUEUE_NON_BLOCKING);
        queue_append(aside, work_after(mark_of_context(context)));
        pool_block_keep_until_done(block, aside);
        queue_close(aside);
    }
    if (!block->pool->is_for_graphs)
        block->pool->used += block->region.size; /* the real driver goes on counting it */
    pool_block_set_allocated(block, false);
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER();
    struct pool_block *pooled = pool_block_at(address);
    if (pooled && pooled->is_allocated)
        return free_pooled(pooled);
    unsigned kinds = 1U << REGION_ALLOCATED | 1U << REGION_MANAGED;
    return address ? memory_free(address, kinds) : CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *ret_free, size_t *ret_total) {
    ENTER_CONTEXT(context);
    SET_IF_ASKED(ret_free, capacity_left(context->device));
    SET_IF_ASKED(ret_total, gpus_host()->memory);
    return CUDA_SUCCESS;
}
