/* Asks about device pointers what MPI and UCX ask, singly and in a batch. */
#include "harness/gpu.h"

static CUpointer_attribute attributes[] = {
    CU_POINTER_ATTRIBUTE_CONTEXT,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
    CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
    CU_POINTER_ATTRIBUTE_BUFFER_ID,
    CU_POINTER_ATTRIBUTE_IS_MANAGED,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    CU_POINTER_ATTRIBUTE_MAPPED,
    CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
    CU_POINTER_ATTRIBUTE_ACCESS_FLAGS,
};

static struct block {
    size_t size;
    CUdeviceptr address;
    uint64_t id;
} blocks[] = {{.size = 100}, {.size = 3000000}};

static CUcontext context;

static void allocate_block(struct block *block) {
    uint64_t old_id = block->id;
    block->address = allocate(block->size);
    CHECK(cuPointerSetAttribute(&(int){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block->address));
    CHECK(cuPointerGetAttribute(&block->id, CU_POINTER_ATTRIBUTE_BUFFER_ID, block->address));
    EXPECT(block->id != old_id);
}

/* Takes out of an answer what differs between runs. */
static uint64_t comparable(const struct block *block, CUpointer_attribute attribute,
                           uint64_t value) {
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return value - (uintptr_t)context;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        return value - block->id;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return value - block->address;
    default:
        return value;
    }
}

static void describe(const struct block *block) {
    CUdeviceptr inside = block->address + 8, base;
    uint64_t batch[COUNT_OF(attributes)] = {0};
    void *outputs[COUNT_OF(attributes)];
    for (size_t i = 0; i < COUNT_OF(attributes); i++)
        outputs[i] = &batch[i];
    CHECK(cuPointerGetAttributes(COUNT_OF(attributes), attributes, outputs, inside));
    for (size_t i = 0; i < COUNT_OF(attributes); i++) {
        uint64_t single = 0;
        CHECK(cuPointerGetAttribute(&single, attributes[i], inside));
        report(comparable(block, attributes[i], single), "%zu single %u", block->size,
               attributes[i]);
        report(comparable(block, attributes[i], batch[i]), "%zu batch %u", block->size,
               attributes[i]);
    }
    size_t size;
    CUmemGenericAllocationHandle handle;
    CHECK(cuMemGetAddressRange(&base, &size, inside));
    EXPECT(base == block->address && size == block->size);
    report(cuMemRetainAllocationHandle(&handle, (void *)inside), "%zu retain", block->size);
}

static void step(void) {
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        unsigned type;
        describe(&blocks[i]);
        CHECK(cuMemFree(blocks[i].address));
        report(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, blocks[i].address),
               "%zu freed", i);
        allocate_block(&blocks[i]);
    }
}

static void rdma(void) {
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        unsigned capable = 0;
        CHECK(cuPointerGetAttribute(&capable, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
                                    blocks[i].address));
        report(capable, "%zu", blocks[i].size);
    }
}

static void report_decompression(const char *name, CUdeviceptr address) {
    unsigned capable = 0;
    CHECK(cuPointerGetAttribute(&capable, CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE, address));
    report(capable, "%s", name);
}

/* What the first call makes lasts, so that later ones see it after a resume. */
static void decompression(void) {
    static CUdeviceptr pooled, mapped[2];
    static CUmemGenericAllocationHandle handles[COUNT_OF(mapped)];
    const size_t size = 2 * MIB;
    int offered;
    CHECK(cuDeviceGetAttribute(&offered, CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK, 0));
    if (!pooled)
        CHECK(cuMemAllocAsync(&pooled, size, NULL));
    report_decompression("small", blocks[0].address);
    report_decompression("large", blocks[1].address);
    report_decompression("pooled", pooled);
    for (int asks = 0; asks <= (offered != 0); asks++) {
        CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                          .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                                          .allocFlags.usage =
                                              asks ? CU_MEM_CREATE_USAGE_HW_DECOMPRESS : 0};
        if (!mapped[asks]) {
            CHECK(cuMemCreate(&handles[asks], size, &properties, 0));
            CHECK(cuMemAddressReserve(&mapped[asks], size, 0, 0, 0));
            CHECK(cuMemMap(mapped[asks], size, 0, handles[asks], 0));
        }
        report_decompression(asks ? "asked" : "mapped", mapped[asks]);
        CHECK(cuMemGetAllocationPropertiesFromHandle(&properties, handles[asks]));
        report(properties.allocFlags.usage, "usage %d", asks);
    }
}

int main(void) {
    context = open_gpu();
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        allocate_block(&blocks[i]);
    return serve(COMMANDS({"step", step}, {"rdma", rdma}, {"decompression", decompression}), NULL);
}
