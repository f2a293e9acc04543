#include "pointer.h"

#define ATTRIBUTE(name)                                                                            \
    { #name, CU_POINTER_ATTRIBUTE_##name }

static const struct {
    const char *name;
    CUpointer_attribute id;
} attributes[] = {
    ATTRIBUTE(CONTEXT),
    ATTRIBUTE(MEMORY_TYPE),
    ATTRIBUTE(DEVICE_POINTER),
    ATTRIBUTE(IS_MANAGED),
    ATTRIBUTE(DEVICE_ORDINAL),
    ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE),
    ATTRIBUTE(RANGE_START_ADDR),
    ATTRIBUTE(RANGE_SIZE),
    ATTRIBUTE(MAPPED),
    ATTRIBUTE(ALLOWED_HANDLE_TYPES),
    ATTRIBUTE(IS_GPU_DIRECT_RDMA_CAPABLE),
    ATTRIBUTE(ACCESS_FLAGS),
    ATTRIBUTE(MEMPOOL_HANDLE),
};

static uint64_t comparable(CUpointer_attribute attribute, uint64_t answer, CUdeviceptr block) {
    CUcontext current;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        CHECK(cuCtxGetCurrent(&current));
        return (answer != 0) + (answer == (uintptr_t)current);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return answer - block;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return answer != 0;
    default:
        return answer;
    }
}

void describe_pointer(const char *name, CUdeviceptr block) {
    CUdeviceptr inside = block + 8, start = block;
    CUmemGenericAllocationHandle handle;
    size_t size = 0;
    for (size_t i = 0; i < COUNT_OF(attributes); i++) {
        uint64_t answer = 0;
        CUresult status = cuPointerGetAttribute(&answer, attributes[i].id, inside);
        if (status == CUDA_SUCCESS)
            report(comparable(attributes[i].id, answer, block), "%s %s", name, attributes[i].name);
        else
            report(status, "%s %s failed", name, attributes[i].name);
    }
    report(cuMemGetAddressRange(&start, &size, inside), "%s range status", name);
    report(block - start, "%s range start", name);
    report(size, "%s range size", name);
    report(cuMemRetainAllocationHandle(&handle, (void *)inside), "%s retain status", name);
}
