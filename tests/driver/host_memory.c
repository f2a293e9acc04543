/* Host memory that the device can reach, at the same address: pinned or registered. */
#include <sys/mman.h>

#include "tests/driver/capture.h"
#include "tests/driver/memory.h"

#define HOST_PAGE (4 * KIB)

static void host_region_finish(void *object) {
    struct region *region = object;
    region_withdraw(region);
    if (region->kind != REGION_REGISTERED)
        munmap((void *)region->start, region->size);
}

static void publish(struct context *context, enum region_kind kind, uint64_t start, uint64_t size,
                    unsigned flags) {
    struct region *region = object_new(KIND_UNNAMED, sizeof *region, context, host_region_finish);
    region->kind = kind;
    region->device = context->device;
    region->start = start;
    region->size = size;
    region->mapping_start = start - start % HOST_PAGE;
    region->mapping_size = round_up(start + size, HOST_PAGE) - region->mapping_start;
    region->host_flags = (flags & CU_MEMHOSTALLOC_WRITECOMBINED) | CU_MEMHOSTALLOC_DEVICEMAP;
    region_publish(region);
}

static CUresult allocate_host(void **ret_pointer, size_t size, unsigned flags) {
    FIND_CONTEXT(context, NULL);
    CHECK(capture_forbid_unsafe_call());
    CHECK(ANSWER(ret_pointer, NULL));
    if (!size)
        return CUDA_SUCCESS;
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(bytes != MAP_FAILED, OUT_OF_MEMORY);
    publish(context, REGION_PINNED, (uint64_t)bytes, size, flags);
    return ANSWER(ret_pointer, bytes);
}

CUresult cuMemAllocHost_v2(void **ret_pointer, size_t size) {
    ENTER();
    return allocate_host(ret_pointer, size, 0);
}

CUresult cuMemHostAlloc(void **ret_pointer, size_t size, unsigned flags) {
    ENTER();
    REQUIRE(flags < 2 * CU_MEMHOSTALLOC_WRITECOMBINED, INVALID_VALUE);
    return allocate_host(ret_pointer, size, flags);
}

CUresult cuMemFreeHost(void *pointer) {
    ENTER();
    return pointer ? memory_free((uint64_t)pointer, 1U << REGION_PINNED) : CUDA_SUCCESS;
}

CUresult cuMemHostRegister_v2(void *pointer, size_t size, unsigned flags) {
    ENTER_CONTEXT(context);
    CHECK(capture_forbid_unsafe_call());
    uint64_t start = (uint64_t)pointer;
    REQUIRE(start + size > start && flags < 2 * CU_MEMHOSTREGISTER_READ_ONLY, INVALID_VALUE);
    const struct region *other = region_overlapping(start, size);
    REQUIRE(!other || other->kind != REGION_REGISTERED, HOST_MEMORY_ALREADY_REGISTERED);
    REQUIRE(!other && host_can_read(start) && host_can_read(start + size - 1), INVALID_VALUE);
    publish(context, REGION_REGISTERED, start, size, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *pointer) {
    ENTER();
    CHECK(capture_forbid_unsafe_call());
    REQUIRE(pointer, INVALID_VALUE);
    REQUIRE(region_at((uint64_t)pointer), HOST_MEMORY_NOT_REGISTERED);
    return memory_free((uint64_t)pointer, 1U << REGION_REGISTERED);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *ret_address, void *pointer, unsigned flags) {
    ENTER_CONTEXT(context);
    const struct region *region = region_at((uint64_t)pointer);
    REQUIRE(region && !region->backing && flags == 0, INVALID_VALUE);
    return ANSWER(ret_address, (CUdeviceptr)pointer);
}

/* The real driver answers for VMM mappings too. */
CUresult cuMemHostGetFlags(unsigned *ret_flags, void *pointer) {
    ENTER_CONTEXT(context);
    const struct region *region = region_at((uint64_t)pointer);
    REQUIRE(region && region->host_flags, INVALID_VALUE);
    return ANSWER(ret_flags, region->host_flags);
}
