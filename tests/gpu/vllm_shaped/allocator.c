/* A pluggable allocator for PyTorch. Each segment is a reservation with one handle, so its memory
 * can be given back and taken again at the same address. One thread calls it. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPORT __attribute__((visibility("default")))
#define SEGMENTS_MAX 1024

#define CHECK(call) check((call), #call)

EXPORT void *segment_new(size_t size, int device, CUstream stream);
EXPORT void segment_free(void *address, size_t size, int device, CUstream stream);
EXPORT void segment_map(void *address);
EXPORT void segment_unmap(void *address);
EXPORT void segment_copy(void *target, void *source, size_t size);

static struct segment {
    CUdeviceptr address; /* 0 in a free slot */
    size_t size;
    int device;
    CUmemGenericAllocationHandle handle;
} segments[SEGMENTS_MAX];

static void check(CUresult status, const char *call) {
    if (status != CUDA_SUCCESS) {
        fprintf(stderr, "%s gave %d\n", call, status);
        abort();
    }
}

static struct segment *segment_at(void *address) {
    for (size_t i = 0; i < SEGMENTS_MAX; i++)
        if (segments[i].address == (CUdeviceptr)address)
            return &segments[i];
    fprintf(stderr, "no segment is at %p\n", address);
    abort();
}

static int has(int device, CUdevice_attribute attribute) {
    int value;
    return cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS && value;
}

static CUmemAllocationProp properties_on(int device) {
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
}

/* A cache may be sent to another host, so it is made fit for RDMA and for the fabric. A device can
 * claim the fabric on a host that is not set up for it. */
static void create_handle(struct segment *segment) {
    CUmemAllocationProp properties = properties_on(segment->device);
    properties.allocFlags.gpuDirectRDMACapable =
        has(segment->device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    if (has(segment->device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) {
        properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC;
        if (cuMemCreate(&segment->handle, segment->size, &properties, 0) == CUDA_SUCCESS)
            return;
        properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    }
    CHECK(cuMemCreate(&segment->handle, segment->size, &properties, 0));
}

void segment_map(void *address) {
    struct segment *segment = segment_at(address);
    CUmemAccessDesc access = {.location = properties_on(segment->device).location,
                              .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    create_handle(segment);
    CHECK(cuMemMap(segment->address, segment->size, 0, segment->handle, 0));
    CHECK(cuMemSetAccess(segment->address, segment->size, &access, 1));
}

void segment_unmap(void *address) {
    struct segment *segment = segment_at(address);
    CHECK(cuMemUnmap(segment->address, segment->size));
    CHECK(cuMemRelease(segment->handle));
}

void *segment_new(size_t size, int device, CUstream stream) {
    (void)stream;
    CUmemAllocationProp properties = properties_on(device);
    size_t granule;
    CHECK(cuMemGetAllocationGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    struct segment *segment = segment_at(NULL);
    segment->size = (size + granule - 1) / granule * granule;
    segment->device = device;
    CHECK(cuMemAddressReserve(&segment->address, segment->size, 0, 0, 0));
    segment_map((void *)segment->address);
    return (void *)segment->address;
}

void segment_free(void *address, size_t size, int device, CUstream stream) {
    (void)size, (void)device, (void)stream;
    struct segment *segment = segment_at(address);
    CHECK(cuCtxSynchronize());
    segment_unmap(address);
    CHECK(cuMemAddressFree(segment->address, segment->size));
    segment->address = 0;
}

void segment_copy(void *target, void *source, size_t size) {
    CHECK(cuMemcpy((CUdeviceptr)target, (CUdeviceptr)source, size));
}
