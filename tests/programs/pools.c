/* Memory from the stream-ordered allocator: a large, an odd and a small block from the default
 * pool, and the same from a created one. */
#include "harness/pointer.h"

#define SIZE (4 * MIB)

enum {
    DEFAULT,
    CREATED,
    POOL_COUNT
};

static const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
static const size_t sizes[] = {SIZE, 2200004, 6912};
static CUmemoryPool pools[POOL_COUNT];
static CUdeviceptr blocks[POOL_COUNT][COUNT_OF(sizes)];
static CUfunction fill, mix, slow_fill;
static CUstream stream, side;
static uint32_t turn;

#define FOR_EACH_BLOCK(pool, i)                                                                    \
    for (size_t pool = 0; pool < POOL_COUNT; pool++)                                               \
        for (size_t i = 0; i < COUNT_OF(sizes); i++)

static void open_context(void) {
    open_gpu();
    CUmodule module = load_kernels();
    fill = function_of(module, "fill");
    mix = function_of(module, "mix");
    slow_fill = function_of(module, "slow_fill");
    stream = new_stream();
    side = new_stream();
}

static CUmemoryPool new_pool(void) {
    CUmemoryPool pool;
    CHECK(cuMemPoolCreate(
        &pool, &(CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = device}));
    return pool;
}

static CUdeviceptr take(CUmemoryPool pool, size_t size, CUstream on) {
    CUdeviceptr block;
    CHECK(pool == pools[DEFAULT] ? cuMemAllocAsync(&block, size, on)
                                 : cuMemAllocFromPoolAsync(&block, size, pool, on));
    return block;
}

static uint64_t attribute_of(CUmemoryPool pool, CUmemPool_attribute attribute) {
    uint64_t value = 0;
    CHECK(cuMemPoolGetAttribute(pool, attribute, &value));
    return value;
}

static void set_attribute(CUmemoryPool pool, CUmemPool_attribute attribute, uint64_t value) {
    CHECK(cuMemPoolSetAttribute(pool, attribute, &value));
}

static void keep_freed_blocks(void) {
    for (size_t pool = 0; pool < POOL_COUNT; pool++)
        set_attribute(pools[pool], CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, UINT64_MAX);
}

static void digest(void) {
    CHECK(cuCtxSynchronize());
    FOR_EACH_BLOCK(pool, i) {
        report(digest_device(blocks[pool][i], sizes[i]), "block %zu of pool %zu", i, pool);
    }
}

static void change(void) {
    FOR_EACH_BLOCK(pool, i) {
        launch_over(mix, stream, blocks[pool][i], sizes[i], ++turn);
    }
    digest();
}

/* Moves every block, and frees the old ones in both ways. */
static void step(void) {
    FOR_EACH_BLOCK(pool, i) {
        CUdeviceptr old = blocks[pool][i];
        blocks[pool][i] = take(pools[pool], sizes[i], stream);
        CHECK(cuMemcpyDtoDAsync(blocks[pool][i], old, sizes[i], stream));
        if (++turn % 3) {
            CHECK(cuMemFreeAsync(old, stream));
        } else {
            CHECK(cuStreamSynchronize(stream));
            CHECK(cuMemFree(old));
        }
    }
    turn++;
    change();
}

/* The driver goes on counting a block that cuMemFree has freed, so none is. */
static void usage(void) {
    for (size_t pool = 0; pool < POOL_COUNT; pool++)
        CHECK(cuMemFreeAsync(take(pools[pool], sizes[1], stream), stream));
    change();
    for (size_t pool = 0; pool < POOL_COUNT; pool++) {
        uint64_t used = attribute_of(pools[pool], CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
        report(used, "used %zu", pool);
        EXPECT(attribute_of(pools[pool], CU_MEMPOOL_ATTR_USED_MEM_HIGH) >= used);
        EXPECT(attribute_of(pools[pool], CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) >= used);
    }
}

/* Frees a block that a slow kernel has yet to write. */
static void free_in_use(CUmemoryPool pool, size_t size, CUstream on) {
    CUdeviceptr block = take(pool, size, on);
    launch_slowly(slow_fill, on, block, size, 0xbad);
    CHECK(cuMemFreeAsync(block, on));
}

static void take_and_check(CUmemoryPool pool, size_t size) {
    CUdeviceptr block = pool ? take(pool, size, side) : allocate(size);
    launch_over(fill, side, block, size, ++turn);
    CHECK(cuCtxSynchronize());
    SAY(digest_device(block, size));
    CHECK(pool ? cuMemFreeAsync(block, side) : cuMemFree(block));
}

static void race(void) {
    for (size_t i = 0; i < COUNT_OF(sizes); i += 2) {
        const CUmemoryPool takers[] = {pools[DEFAULT], pools[CREATED], NULL};
        for (size_t taker = 0; taker < COUNT_OF(takers); taker++) {
            free_in_use(pools[DEFAULT], sizes[i], stream);
            CHECK(cuMemPoolTrimTo(pools[DEFAULT], 0));
            take_and_check(takers[taker], sizes[i]);
        }
    }
}

/* A new stream may get a destroyed one's handle, but is not ordered after its work. */
static void race_with_destroyed_stream(void) {
    free_in_use(pools[DEFAULT], SIZE, side);
    CHECK(cuStreamDestroy(side));
    side = new_stream();
    take_and_check(pools[DEFAULT], SIZE);
}

/* Leaves a free for the suspend to find, and takes the last one's memory. */
static void leave_free_pending(void) {
    take_and_check(pools[CREATED], SIZE);
    free_in_use(pools[CREATED], SIZE, stream);
}

static void configure(void) {
    static const CUmemPool_attribute settings[] = {
        CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
        CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD};
    turn++;
    for (size_t pool = 0; pool < POOL_COUNT; pool++) {
        CUmemAccess_flags access;
        if (TRIED(cuMemPoolGetAccess(&access, pools[pool], &(CUmemLocation){.type = device.type})))
            SAY(access);
        for (size_t i = 0; i < COUNT_OF(settings); i++) {
            bool is_size = settings[i] == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            SAY(attribute_of(pools[pool], settings[i]));
            set_attribute(pools[pool], settings[i],
                          is_size ? turn * GIB + pool : (turn + pool + i) % 2);
        }
    }
}

/* cuMemAllocAsync takes from the pool that the last call made current. */
static void switch_pool(void) {
    CUmemoryPool current, original, owner = NULL;
    CUdeviceptr block;
    CHECK(cuDeviceGetDefaultMemPool(&original, 0));
    CHECK(cuDeviceGetMemPool(&current, 0));
    CHECK(cuMemAllocAsync(&block, KIB, stream));
    CHECK(cuStreamSynchronize(stream));
    (void)TRIED(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, block));
    SAY(original == pools[DEFAULT]);
    SAY(current == pools[CREATED]);
    SAY(owner == current);
    CHECK(cuMemFreeAsync(block, stream));
    CHECK(cuDeviceSetMemPool(0, pools[current == pools[DEFAULT] ? CREATED : DEFAULT]));
}

static void pointers(void) {
    describe_pointer("large", blocks[DEFAULT][0]);
    describe_pointer("odd", blocks[CREATED][1]);
    describe_pointer("small", blocks[CREATED][2]);
}

/* The blocks that the graph uses are older than its capture, during which another is taken. */
static void run_graph(void) {
    static CUgraphExec exec;
    if (!exec) {
        CUgraph graph;
        CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
        launch_over(mix, stream, blocks[CREATED][0], SIZE, 1);
        CHECK(cuMemFreeAsync(take(pools[DEFAULT], 2 * SIZE, side), side));
        CHECK(cuMemcpyDtoDAsync(blocks[DEFAULT][1], blocks[CREATED][0], KIB, stream));
        CHECK(cuStreamEndCapture(stream, &graph));
        CHECK(cuGraphInstantiate(&exec, graph, 0));
    }
    CHECK(cuGraphLaunch(exec, stream));
    digest();
}

static void reset(void) {
    CHECK(cuDevicePrimaryCtxReset(0));
    open_context();
    change();
}

/* The old pool's blocks stay, until the next step frees them. */
static void replace_pool(void) {
    CUmemoryPool current;
    CHECK(cuDeviceSetMemPool(0, pools[CREATED]));
    CHECK(cuMemPoolDestroy(pools[CREATED]));
    CHECK(cuDeviceGetMemPool(&current, 0));
    SAY(current == pools[DEFAULT]);
    pools[CREATED] = new_pool();
    change();
}

static void drain(void) {
    FOR_EACH_BLOCK(pool, i) {
        CHECK(cuMemFreeAsync(blocks[pool][i], stream));
    }
    CHECK(cuStreamSynchronize(stream));
    for (size_t pool = 0; pool < POOL_COUNT; pool++) {
        CHECK(cuMemPoolTrimTo(pools[pool], 0));
        report(attribute_of(pools[pool], CU_MEMPOOL_ATTR_USED_MEM_CURRENT), "used %zu", pool);
        report(attribute_of(pools[pool], CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), "reserved %zu",
               pool);
    }
}

static void cache(CUmemoryPool pool, size_t size) {
    CHECK(cuMemFreeAsync(take(pool, size, stream), stream));
    CHECK(cuStreamSynchronize(stream));
}

/* Each allocator asks for over half of the GPU, while a pool keeps as much. */
static void crowd(void) {
    size_t available, total;
    CUdeviceptr block;
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = device};
    CHECK(cuMemGetInfo(&available, &total));
    size_t size = available / 5 * 3 / SIZE * SIZE;
    cache(pools[DEFAULT], size);
    if (TRIED(cuMemAlloc(&block, size)))
        CHECK(cuMemFree(block));
    cache(pools[DEFAULT], size);
    if (TRIED(cuMemCreate(&handle, size, &properties, 0)))
        CHECK(cuMemRelease(handle));
    cache(pools[DEFAULT], size);
    cache(pools[CREATED], size);
    cache(pools[CREATED], size + SIZE);
}

/* Blocks of just over half a granule, which only a pool packs tightly. */
static void pack(void) {
    const size_t size = MIB + 64 * KIB, count = 120;
    size_t before, after, total;
    CHECK(cuMemGetInfo(&before, &total));
    for (size_t i = 0; i < count; i++)
        take(pools[CREATED], size, stream);
    CHECK(cuMemGetInfo(&after, &total));
    report(before - after < count * size / 2 * 3, "is tight");
}

/* The driver rounds the cap up. One block goes back each time. */
static void fill_capped(void) {
    static CUmemoryPool capped;
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                                 .maxSize = 20 * MIB};
    if (!capped)
        CHECK(cuMemPoolCreate(&capped, &properties));
    CUdeviceptr block = 0, last = 0;
    size_t count = 0;
    for (; count < 99 && !cuMemAllocFromPoolAsync(&block, 2 * MIB, capped, stream); count++)
        last = block;
    CHECK(cuMemFreeAsync(last, stream));
    report(count, "blocks");
}

int main(void) {
    open_context();
    CHECK(cuDeviceGetDefaultMemPool(&pools[DEFAULT], 0));
    pools[CREATED] = new_pool();
    FOR_EACH_BLOCK(pool, i) {
        blocks[pool][i] = take(pools[pool], sizes[i], stream);
        launch_over(fill, stream, blocks[pool][i], sizes[i], ++turn);
    }
    CHECK(cuStreamSynchronize(stream));
    return serve(COMMANDS({"step", step}, {"change", change}, {"digest", digest}, {"usage", usage},
                          {"keep_freed_blocks", keep_freed_blocks}, {"race", race},
                          {"race_with_destroyed_stream", race_with_destroyed_stream},
                          {"leave_free_pending", leave_free_pending}, {"configure", configure},
                          {"switch_pool", switch_pool}, {"pointers", pointers},
                          {"run_graph", run_graph}, {"reset", reset},
                          {"replace_pool", replace_pool}, {"drain", drain}, {"crowd", crowd},
                          {"pack", pack}, {"fill_capped", fill_capped}),
                 NULL);
}
