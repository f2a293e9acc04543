/* Making pools, choosing a device's, and their attributes and access. */
#include "tests/driver/pool.h"

#define ATTRIBUTE(name) CU_MEMPOOL_ATTR_##name

#define ENTER_POOL(variable, handle)                                                               \
    ENTER();                                                                                       \
    struct pool *variable = object_find(KIND_POOL, handle);                                        \
    REQUIRE(variable, INVALID_VALUE)

static struct pool *default_pools[DEVICES_MAX], *chosen_pools[DEVICES_MAX];

static struct pool *default_pool(CUdevice device) {
    if (!default_pools[device])
        default_pools[device] = pool_new(device, KIND_POOL);
    return default_pools[device];
}

struct pool *pool_current(CUdevice device) {
    return chosen_pools[device] ? chosen_pools[device] : default_pool(device);
}

struct pool *pool_for_graphs(CUdevice device) {
    static struct pool *pools[DEVICES_MAX];
    if (!pools[device]) {
        pools[device] = pool_new(device, KIND_UNNAMED);
        pools[device]->is_for_graphs = true;
    }
    return pools[device];
}

static bool is_device(const CUmemLocation *location) {
    return location && location->type == CU_MEM_LOCATION_TYPE_DEVICE &&
           device_check(location->id) == CUDA_SUCCESS;
}

CUresult pool_check_properties(const CUmemPoolProps *properties) {
    REQUIRE(properties && properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    CUmemLocationType type = properties->location.type;
    if (type == CU_MEM_LOCATION_TYPE_HOST || type == CU_MEM_LOCATION_TYPE_HOST_NUMA) {
        complain("pools on the host are not simulated");
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    REQUIRE(is_device(&properties->location), INVALID_VALUE);
    REQUIRE(properties->handleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *ret_handle, const CUmemPoolProps *properties) {
    ENTER();
    REQUIRE(ret_handle, INVALID_VALUE);
    CHECK(pool_check_properties(properties));
    struct pool *pool = pool_new(properties->location.id, KIND_POOL);
    pool->max_size = properties->maxSize;
    return ANSWER(ret_handle, pool->object.handle);
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    ENTER_POOL(pool, handle);
    REQUIRE(pool != default_pools[pool->device], INVALID_VALUE);
    if (chosen_pools[pool->device] == pool)
        chosen_pools[pool->device] = NULL;
    pool_destroy(pool);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *ret_handle, CUdevice device) {
    ENTER();
    CHECK(device_check(device));
    return ANSWER(ret_handle, default_pool(device)->object.handle);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *ret_handle, CUdevice device) {
    ENTER();
    CHECK(device_check(device));
    return ANSWER(ret_handle, pool_current(device)->object.handle);
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool handle) {
    ENTER_POOL(pool, handle);
    REQUIRE(pool->device == device, INVALID_VALUE);
    chosen_pools[device] = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t bytes_to_keep) {
    ENTER_POOL(pool, handle);
    pool_trim(pool, bytes_to_keep);
    return CUDA_SUCCESS;
}

static CUresult get_attribute(const struct pool *pool, CUmemPool_attribute attribute, void *value) {
    REQUIRE(attribute && attribute <= ATTRIBUTE(USED_MEM_HIGH), INVALID_VALUE);
    if (attribute < COUNT_OF(pool->reuse_policies))
        return ANSWER((int *)value, pool->reuse_policies[attribute]);
    const uint64_t sizes[] = {
        [ATTRIBUTE(RELEASE_THRESHOLD)] = pool->release_threshold,
        [ATTRIBUTE(RESERVED_MEM_CURRENT)] = pool->reserved,
        [ATTRIBUTE(RESERVED_MEM_HIGH)] = pool->reserved_high,
        [ATTRIBUTE(USED_MEM_CURRENT)] = pool->used,
        [ATTRIBUTE(USED_MEM_HIGH)] = pool->used_high,
    };
    return ANSWER((uint64_t *)value, sizes[attribute]);
}

static CUresult set_attribute(struct pool *pool, CUmemPool_attribute attribute, const void *value) {
    REQUIRE(value && attribute, INVALID_VALUE);
    if (attribute < COUNT_OF(pool->reuse_policies))
        pool->reuse_policies[attribute] = *(const int *)value != 0;
    else if (attribute == ATTRIBUTE(RELEASE_THRESHOLD))
        pool->release_threshold = *(const uint64_t *)value;
    else if (attribute == ATTRIBUTE(RESERVED_MEM_HIGH) && !*(const uint64_t *)value)
        pool->reserved_high = pool->reserved;
    else if (attribute == ATTRIBUTE(USED_MEM_HIGH) && !*(const uint64_t *)value)
        pool->used_high = pool->used;
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
    ENTER_POOL(pool, handle);
    return get_attribute(pool, attribute, value);
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
    ENTER_POOL(pool, handle);
    return set_attribute(pool, attribute, value);
}

CUresult cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc *grants, size_t count) {
    ENTER_POOL(pool, handle);
    REQUIRE(grants || !count, INVALID_VALUE);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(is_device(&grants[i].location), INVALID_VALUE);
        REQUIRE(grants[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
                    (!grants[i].flags && grants[i].location.id != pool->device),
                INVALID_VALUE);
    }
    for (size_t i = 0; i < count; i++) {
        pool->access[grants[i].location.id] = grants[i].flags;
        for (struct pool_block *block = pool->blocks; block; block = block->next)
            block->region.access[grants[i].location.id] = grants[i].flags;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags *ret_flags, CUmemoryPool handle,
                            CUmemLocation *location) {
    ENTER_POOL(pool, handle);
    REQUIRE(is_device(location), INVALID_VALUE);
    return ANSWER(ret_flags, pool->access[location->id]);
}

/* 0, which is no attribute, for an unknown one. */
static CUmemPool_attribute pool_attribute_for(CUgraphMem_attribute attribute) {
    static const CUmemPool_attribute attributes[] = {
        [CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT] = ATTRIBUTE(USED_MEM_CURRENT),
        [CU_GRAPH_MEM_ATTR_USED_MEM_HIGH] = ATTRIBUTE(USED_MEM_HIGH),
        [CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT] = ATTRIBUTE(RESERVED_MEM_CURRENT),
        [CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH] = ATTRIBUTE(RESERVED_MEM_HIGH),
    };
    return attribute < COUNT_OF(attributes) ? attributes[attribute] : 0;
}

CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute,
                                      void *value) {
    ENTER();
    CHECK(device_check(device));
    return get_attribute(pool_for_graphs(device), pool_attribute_for(attribute), value);
}

CUresult cuDeviceSetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute,
                                      void *value) {
    ENTER();
    CHECK(device_check(device));
    return set_attribute(pool_for_graphs(device), pool_attribute_for(attribute), value);
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    ENTER();
    CHECK(device_check(device));
    pool_trim(pool_for_graphs(device), 0);
    return CUDA_SUCCESS;
}
