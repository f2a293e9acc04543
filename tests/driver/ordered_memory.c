/* Allocating and freeing in a stream's order, or as nodes of a graph. */
#include "tests/driver/capture.h"
#include "tests/driver/pool.h"

/* The memory is there from now on, so that the graph's other nodes can be checked against it. */
CUresult allocation_prepare(struct operation *operation) {
    CUDA_MEM_ALLOC_NODE_PARAMS_v2 *params = &operation->params.alloc;
    CHECK(pool_check_properties(&params->poolProps));
    REQUIRE(params->bytesize && !params->poolProps.handleTypes &&
                (params->accessDescs || !params->accessDescCount),
            INVALID_VALUE);
    for (size_t i = 0; i < params->accessDescCount; i++)
        CHECK(device_check(params->accessDescs[i].location.id));
    CHECK(pool_block_new(pool_for_graphs(params->poolProps.location.id), params->bytesize,
                         &operation->block));

    struct region *region = &operation->block->region;
    for (size_t i = 0; i < params->accessDescCount; i++)
        region->access[params->accessDescs[i].location.id] = params->accessDescs[i].flags;
    operation->storage_size = params->accessDescCount * sizeof *params->accessDescs;
    if (operation->storage_size)
        operation->storage = duplicate(params->accessDescs, operation->storage_size);
    params->accessDescs = operation->storage;
    params->dptr = region->start;
    return CUDA_SUCCESS;
}

CUresult free_prepare(struct operation *operation) {
    struct pool_block *block = pool_block_at(operation->params.free.dptr);
    REQUIRE(block && block->pool->is_for_graphs, INVALID_VALUE);
    block->holds++;
    operation->block = block;
    return CUDA_SUCCESS;
}

static CUresult capture_allocation(CUdeviceptr *ret_address, size_t size, CUdevice device,
                                   struct stream *stream) {
    CUgraphNodeParams params = {.type = NODE_TYPE(MEM_ALLOC), .alloc.bytesize = size};
    params.alloc.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    params.alloc.poolProps.location =
        (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    struct graph_node *node;
    CHECK(capture_add(stream, params, &node));
    return ANSWER(ret_address, node->operation.params.alloc.dptr);
}

static CUresult allocate_from(CUdeviceptr *ret_address, size_t size, struct pool *pool,
                              struct stream *stream) {
    CHECK(ANSWER(ret_address, 0));
    if (!size)
        return CUDA_SUCCESS;
    if (stream->capture)
        return capture_allocation(ret_address, size, pool->device, stream);
    CHECK(capture_forbid_use_of(stream));

    uint64_t queue_id = mark_of_queue(stream->queue).queue_id;
    struct pool_block *block = pool->blocks;
    while (block && (block->freed_in != queue_id || block->region.size != size))
        block = block->next;
    if (block) {
        block->holds++;
        block->region.object.id = new_id();
    } else {
        CHECK(pool_block_new(pool, size, &block));
    }
    *ret_address = block->region.start;
    pool_block_set_allocated(block, true);
    pool_block_release(block);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *ret_address, size_t size, CUstream handle) {
    ENTER();
    FIND_STREAM(stream, handle);
    return allocate_from(ret_address, size, pool_current(stream->object.context->device), stream);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *ret_address, size_t size, CUmemoryPool pool_handle,
                                 CUstream handle) {
    ENTER();
    FIND_STREAM(stream, handle);
    struct pool *pool = object_find(KIND_POOL, pool_handle);
    REQUIRE(pool, INVALID_VALUE);
    return allocate_from(ret_address, size, pool, stream);
}

struct doomed {
    uint64_t start, id;
};

static void free_allocation(void *payload) {
    const struct doomed *doomed = payload;
    struct region *region = region_at(doomed->start);
    if (region && region->object.id == doomed->id)
        object_destroy(region);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    ENTER();
    FIND_STREAM(stream, handle);
    if (!address)
        return CUDA_SUCCESS;
    if (stream->capture)
        return capture_add(stream, params_of_free(address), NULL);
    const struct region *region = region_at(address);
    if (region && region->kind == REGION_ALLOCATED && region->start == address) {
        struct doomed doomed = {address, region->object.id};
        return stream_submit(stream, work_finishing(free_allocation, &doomed, sizeof doomed));
    }

    struct pool_block *block = pool_block_at(address);
    REQUIRE(block && block->is_allocated, INVALID_VALUE);
    CHECK(capture_forbid_use_of(stream));
    pool_block_keep_until_done(block, stream->queue);
    block->freed_in = mark_of_queue(stream->queue).queue_id;
    pool_block_set_allocated(block, false);
    return CUDA_SUCCESS;
}
