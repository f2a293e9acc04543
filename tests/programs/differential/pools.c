/* The stream-ordered allocator. The driver goes on counting a block that cuMemFree has freed, and
 * can crash in a run that destroys pools which are in use, so pools.c has those calls instead. */
#include "moves.h"

static struct place {
    CUmemoryPool pool;
    CUstream stream;
    CUdeviceptr block;
    size_t size;
} places[PLACES];

/* A place with no pool stands for the default one. */
static CUmemoryPool pool_of(const struct place *place) {
    CUmemoryPool pool = place->pool;
    if (!pool)
        CHECK(cuDeviceGetDefaultMemPool(&pool, 0));
    return pool;
}

static void toggle_pool(struct place *place) {
    CUmemPoolProps properties = {.allocType = below(4) ? CU_MEM_ALLOCATION_TYPE_PINNED
                                                       : CU_MEM_ALLOCATION_TYPE_INVALID,
                                 .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    if (place->pool) {
        CUmemoryPool usual = pool_of(&(struct place){0});
        uint64_t used = 0;
        CHECK(cuMemPoolGetAttribute(place->pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used));
        if (used)
            return;
        CHECK(cuDeviceSetMemPool(0, usual));
        (void)TRIED(cuMemPoolDestroy(place->pool));
        place->pool = NULL;
    } else if (!TRIED(cuMemPoolCreate(&place->pool, &properties))) {
        place->pool = NULL;
    }
}

static void choose_pool(struct place *place) {
    CUmemoryPool current;
    CHECK(cuDeviceGetMemPool(&current, 0));
    for (size_t i = 0; i < PLACES; i++)
        SAY(current == places[i].pool);
    (void)TRIED(cuDeviceSetMemPool(0, pool_of(place)));
}

static void toggle_block(struct place *place) {
    static const size_t sizes[] = {4, 260, 70004, 2 * MIB, 2 * MIB + 4, 6 * MIB + 100};
    const struct place *other = &places[below(PLACES)];
    if (place->block) {
        SAY(digest_device(place->block, place->size));
        (void)TRIED(cuMemFreeAsync(place->block, other->stream));
        place->block = 0;
        return;
    }
    place->size = sizes[below(COUNT_OF(sizes))];
    CHECK(below(2)
              ? cuMemAllocAsync(&place->block, place->size, place->stream)
              : cuMemAllocFromPoolAsync(&place->block, place->size, pool_of(other), place->stream));
    SAY(place->block % 256);
    launch_over(function_of(module, "fill"), place->stream, place->block, place->size, moves_made);
}

static void toggle_stream(struct place *place) {
    if (place->stream)
        CHECK(cuStreamDestroy(place->stream));
    place->stream = place->stream ? NULL : new_stream();
}

/* How much a pool reserves is its own affair, so that is never reported. */
static void use_attribute(struct place *place) {
    static const CUmemPool_attribute attributes[] = {
        CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES,
        CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
        CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
        99};
    CUmemPool_attribute attribute = attributes[below(COUNT_OF(attributes))];
    uint64_t value = 0;
    if (TRIED(cuMemPoolGetAttribute(pool_of(place), attribute, &value)))
        SAY(value);
    value = below(2) * (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? 64 * MIB : 1);
    (void)TRIED(cuMemPoolSetAttribute(pool_of(place), attribute, &value));
}

static void trim(struct place *place) {
    CUmemPool_attribute mark =
        below(2) ? CU_MEMPOOL_ATTR_USED_MEM_HIGH : CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
    (void)TRIED(cuMemPoolTrimTo(pool_of(place), below(3) * 2 * MIB));
    (void)TRIED(cuMemPoolSetAttribute(pool_of(place), mark, &(uint64_t){below(2)}));
}

void move_pools(void) {
    static void (*const moves[])(struct place *) = {
        toggle_pool,   choose_pool,   toggle_block,  toggle_block, toggle_block,
        toggle_stream, use_attribute, use_attribute, trim,
    };
    struct place *place = &places[below(PLACES)];
    moves[below(COUNT_OF(moves))](place);
}
