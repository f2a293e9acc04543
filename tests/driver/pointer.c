/* What the driver says about an address. */
#include "tests/driver/gpus.h"
#include "tests/driver/memory.h"
#include "tests/driver/pool.h"

#define ATTRIBUTE(name) CU_POINTER_ATTRIBUTE_##name
#define NO_DEVICE_ORDINAL (-2)

static size_t attribute_size(CUpointer_attribute attribute) {
    switch (attribute) {
    case ATTRIBUTE(MEMORY_TYPE):
    case ATTRIBUTE(SYNC_MEMOPS):
    case ATTRIBUTE(IS_MANAGED):
    case ATTRIBUTE(DEVICE_ORDINAL):
    case ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE):
    case ATTRIBUTE(MAPPED):
    case ATTRIBUTE(IS_GPU_DIRECT_RDMA_CAPABLE):
    case ATTRIBUTE(ACCESS_FLAGS):
    case ATTRIBUTE(IS_HW_DECOMPRESS_CAPABLE):
        return sizeof(uint32_t);
    default:
        return sizeof(uint64_t);
    }
}

static uint64_t attribute_value(const struct region *region, CUpointer_attribute attribute,
                                uint64_t address) {
    bool is_mapping = region->kind == REGION_MAPPED;
    bool is_on_host =
        region->kind >= REGION_PINNED ||
        (is_mapping && mapping_properties(region)->location.type != CU_MEM_LOCATION_TYPE_DEVICE);
    uint64_t range_start = region->start, range_size = region->size;
    reservation_find(address, &range_start, &range_size);

    const uint64_t values[] = {
        [ATTRIBUTE(CONTEXT)] = is_mapping || region->kind == REGION_POOLED
                                   ? 0
                                   : (uint64_t)region->object.context->object.handle,
        [ATTRIBUTE(MEMORY_TYPE)] = is_on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
        [ATTRIBUTE(DEVICE_POINTER)] = address,
        [ATTRIBUTE(HOST_POINTER)] = region->backing ? 0 : address,
        [ATTRIBUTE(SYNC_MEMOPS)] = region->sync_memops,
        [ATTRIBUTE(BUFFER_ID)] = region->object.id,
        [ATTRIBUTE(IS_MANAGED)] = region->kind == REGION_MANAGED,
        [ATTRIBUTE(DEVICE_ORDINAL)] = (uint64_t)region->device,
        [ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE)] = region->kind == REGION_ALLOCATED,
        [ATTRIBUTE(RANGE_START_ADDR)] = range_start,
        [ATTRIBUTE(RANGE_SIZE)] = range_size,
        [ATTRIBUTE(MAPPED)] = true,
        [ATTRIBUTE(ALLOWED_HANDLE_TYPES)] =
            is_mapping ? mapping_properties(region)->requestedHandleTypes : 0,
        [ATTRIBUTE(IS_GPU_DIRECT_RDMA_CAPABLE)] =
            is_mapping ? mapping_properties(region)->allocFlags.gpuDirectRDMACapable
                       : region->kind == REGION_ALLOCATED,
        [ATTRIBUTE(ACCESS_FLAGS)] =
            is_mapping ? region->access[region->device] : CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        [ATTRIBUTE(MEMPOOL_HANDLE)] =
            region->kind == REGION_POOLED
                ? (uint64_t)pool_block_at(region->start)->pool->object.handle
                : 0,
        [ATTRIBUTE(MAPPING_SIZE)] = region->mapping_size,
        [ATTRIBUTE(MAPPING_BASE_ADDR)] = region->mapping_start,
        [ATTRIBUTE(MEMORY_BLOCK_ID)] = region->mapping_start >> 12,
        [ATTRIBUTE(IS_HW_DECOMPRESS_CAPABLE)] =
            is_mapping
                ? (mapping_properties(region)->allocFlags.usage &
                   CU_MEM_CREATE_USAGE_HW_DECOMPRESS) != 0
                : region->kind == REGION_ALLOCATED && gpu_decompresses(gpu_of(region->device)),
    };
    return values[attribute];
}

static bool is_known(CUpointer_attribute attribute) {
    return attribute >= ATTRIBUTE(CONTEXT) && attribute <= ATTRIBUTE(IS_HW_DECOMPRESS_CAPABLE);
}

static void store(void *data, CUpointer_attribute attribute, uint64_t value) {
    memcpy(data, &value, attribute_size(attribute));
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER();
    const struct region *region = region_at(address);
    REQUIRE(data && region && is_known(attribute), INVALID_VALUE);
    store(data, attribute, attribute_value(region, attribute, address));
    REQUIRE(attribute != (region->backing ? ATTRIBUTE(HOST_POINTER) : ATTRIBUTE(P2P_TOKENS)),
            INVALID_VALUE);
    return CUDA_SUCCESS;
}

/* Outside any region the batch call succeeds, and leaves the range alone unless it is reserved. */
static void store_default(void *data, CUpointer_attribute attribute, uint64_t address) {
    uint64_t start, size;
    if (attribute == ATTRIBUTE(RANGE_START_ADDR) || attribute == ATTRIBUTE(RANGE_SIZE)) {
        if (reservation_find(address, &start, &size))
            store(data, attribute, attribute == ATTRIBUTE(RANGE_SIZE) ? size : start);
    } else if (attribute == ATTRIBUTE(DEVICE_ORDINAL)) {
        store(data, attribute, (uint64_t)NO_DEVICE_ORDINAL);
    } else {
        store(data, attribute, attribute == ATTRIBUTE(HOST_POINTER) ? address : 0);
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data,
                                CUdeviceptr address) {
    ENTER();
    REQUIRE(count && attributes && data, INVALID_VALUE);
    const struct region *region = region_at(address);
    for (unsigned i = 0; i < count; i++) {
        REQUIRE(data[i] && is_known(attributes[i]) && attributes[i] != ATTRIBUTE(P2P_TOKENS),
                INVALID_VALUE);
        if (region)
            store(data[i], attributes[i], attribute_value(region, attributes[i], address));
        else
            store_default(data[i], attributes[i], address);
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                               CUdeviceptr address) {
    ENTER();
    struct region *region = region_at(address);
    REQUIRE(value && region && attribute == ATTRIBUTE(SYNC_MEMOPS), INVALID_VALUE);
    REQUIRE(region->kind != REGION_MAPPED, NOT_SUPPORTED);
    region->sync_memops = *(const unsigned *)value;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *ret_start, size_t *ret_size, CUdeviceptr address) {
    ENTER_CONTEXT(context);
    const struct region *region = region_at(address);
    REQUIRE(region, NOT_FOUND);
    SET_IF_ASKED(ret_start, region->start);
    SET_IF_ASKED(ret_size, region->size);
    return CUDA_SUCCESS;
}
