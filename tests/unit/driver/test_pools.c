#include "tests/unit/driver/fixture.h"

#define EXPECT_SIZE(pool, name, size) cr_assert_eq(size_of(pool, CU_MEMPOOL_ATTR_##name), size)

static uint64_t size_of(CUmemoryPool pool, CUmemPool_attribute attribute) {
    uint64_t size;
    OK(cuMemPoolGetAttribute(pool, attribute, &size));
    return size;
}

static CUdeviceptr allocate_in(CUstream stream, size_t size) {
    CUdeviceptr address;
    OK(cuMemAllocAsync(&address, size, stream));
    return address;
}

Test(pools, memory_goes_back_at_a_synchronise_unless_the_threshold_keeps_it, .init = start) {
    CUmemoryPool pool;
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    FAILS(INVALID_VALUE, cuMemPoolDestroy(pool));
    size_t before = free_memory();
    CUdeviceptr block = allocate_in(NULL, MIB);
    EXPECT_SIZE(pool, USED_MEM_CURRENT, MIB);
    EXPECT_SIZE(pool, RESERVED_MEM_CURRENT, before - free_memory());
    OK(cuMemFreeAsync(block, NULL));
    FAILS(INVALID_VALUE, cuMemFreeAsync(block, NULL));
    OK(cuStreamSynchronize(NULL));
    cr_assert_eq(free_memory(), before);
    EXPECT_SIZE(pool, USED_MEM_HIGH, MIB);

    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(uint64_t){UINT64_MAX}));
    OK(cuMemFree(allocate_in(NULL, MIB)));
    OK(cuCtxSynchronize());
    cr_assert_lt(free_memory(), before);
    OK(cuMemPoolTrimTo(pool, 0));
    cr_assert_eq(free_memory(), before);
}

Test(pools, only_its_own_stream_reuses_a_block_whose_free_is_queued, .init = start) {
    CUstream stream = new_stream(0);
    CUdeviceptr block = allocate_in(stream, MIB);
    volatile int *flag = hold(stream);
    OK(cuMemFreeAsync(block, stream));
    cr_assert_neq(allocate_in(new_stream(0), MIB), block);
    cr_assert_eq(allocate_in(stream, MIB), block);
    OK(cuMemsetD32Async(block, 3, 1, stream));
    *flag = 1;
    cr_assert_eq(word_at(block), 3);
}

Test(pools, a_plain_free_neither_waits_nor_makes_queued_work_fault, .init = start) {
    CUdeviceptr block = allocate_in(NULL, MIB);
    volatile int *flag = hold(NULL);
    OK(cuMemsetD32(block, 3, 1));
    OK(cuMemFree(block));
    *flag = 1;
    OK(cuCtxSynchronize());
    FAILS(INVALID_VALUE, cuMemsetD32(block, 3, 1));
}

Test(pools, a_block_outlives_a_reset_and_its_pool, .init = start) {
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemoryPool pool, found;
    size_t before = free_memory();
    OK(cuMemPoolCreate(&pool, &properties));
    OK(cuDeviceSetMemPool(0, pool));
    CUdeviceptr block = allocate_in(NULL, 4);
    OK(cuMemsetD32(block, 7, 1));
    OK(cuCtxSynchronize());
    OK(cuDevicePrimaryCtxReset(0));
    start();

    CUcontext owner;
    OK(cuPointerGetAttribute(&found, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, block));
    OK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, block));
    cr_assert(found == pool && !owner);
    OK(cuMemPoolDestroy(pool));
    FAILS(INVALID_VALUE, cuMemPoolTrimTo(pool, 0));
    cr_assert_eq(word_at(block), 7);
    OK(cuMemFree(block));
    cr_assert_eq(free_memory(), before);
}

Test(pools, a_graph_s_allocation_must_be_freed_before_the_next_launch, .init = start) {
    CUstream stream = new_stream(0);
    CUgraph graph;
    CUgraphExec exec;
    size_t before = free_memory();
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CUdeviceptr scratch = allocate_in(stream, 4), result = allocate_in(stream, 4);
    OK(cuMemsetD32Async(scratch, 5, 1, stream));
    OK(cuMemcpyDtoDAsync(result, scratch, 4, stream));
    OK(cuMemFreeAsync(scratch, stream));
    OK(cuStreamEndCapture(stream, &graph));
    FAILS(NOT_SUPPORTED, cuGraphClone(&(CUgraph){0}, graph));
    OK(cuGraphInstantiate(&exec, graph, 0));
    OK(cuGraphDestroy(graph));

    OK(cuGraphLaunch(exec, stream));
    FAILS(INVALID_VALUE, cuGraphLaunch(exec, stream));
    OK(cuMemFreeAsync(result, stream));
    OK(cuGraphLaunch(exec, stream));
    OK(cuGraphExecDestroy(exec));
    cr_assert_eq(word_at(result), 5);
    OK(cuMemFree(result));
    OK(cuDeviceGraphMemTrim(0));
    cr_assert_eq(free_memory(), before);
}
