/* What the devices say about themselves. The figures are an H100's, but for a few processors. */
#include <stdio.h>

#include "tests/driver/gpus.h"
#include "tests/driver/setting.h"

#define ATTRIBUTE(name) [CU_DEVICE_ATTRIBUTE_##name]

static const int attributes[CU_DEVICE_ATTRIBUTE_MAX] = {
    ATTRIBUTE(ASYNC_ENGINE_COUNT) = 3,
    ATTRIBUTE(CAN_MAP_HOST_MEMORY) = 1,
    ATTRIBUTE(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) = 1,
    ATTRIBUTE(CLOCK_RATE) = 1980000,
    ATTRIBUTE(CONCURRENT_KERNELS) = 1,
    ATTRIBUTE(CONCURRENT_MANAGED_ACCESS) = 1,
    ATTRIBUTE(GPU_DIRECT_RDMA_SUPPORTED) = 1,
    ATTRIBUTE(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) = 1,
    ATTRIBUTE(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) = 1,
    ATTRIBUTE(HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 1,
    ATTRIBUTE(HOST_REGISTER_SUPPORTED) = 1,
    ATTRIBUTE(IPC_EVENT_SUPPORTED) = 1,
    ATTRIBUTE(L2_CACHE_SIZE) = 50 * MIB,
    ATTRIBUTE(MANAGED_MEMORY) = 1,
    ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR) = PROCESSOR_BLOCKS,
    ATTRIBUTE(MAX_BLOCK_DIM_X) = BLOCK_THREADS_MAX,
    ATTRIBUTE(MAX_BLOCK_DIM_Y) = BLOCK_THREADS_MAX,
    ATTRIBUTE(MAX_BLOCK_DIM_Z) = BLOCK_DEPTH_MAX,
    ATTRIBUTE(MAX_GRID_DIM_X) = INT32_MAX,
    ATTRIBUTE(MAX_GRID_DIM_Y) = UINT16_MAX,
    ATTRIBUTE(MAX_GRID_DIM_Z) = UINT16_MAX,
    ATTRIBUTE(MAX_PITCH) = INT32_MAX,
    ATTRIBUTE(MAX_REGISTERS_PER_BLOCK) = 65536,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK) = SHARED_BYTES_DEFAULT,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = SHARED_BYTES_MAX,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = SHARED_BYTES_MAX + KIB,
    ATTRIBUTE(MAX_THREADS_PER_BLOCK) = BLOCK_THREADS_MAX,
    ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR) = PROCESSOR_THREADS,
    ATTRIBUTE(MEMORY_POOLS_SUPPORTED) = 1,
    ATTRIBUTE(MULTIPROCESSOR_COUNT) = PROCESSOR_COUNT,
    ATTRIBUTE(STREAM_PRIORITIES_SUPPORTED) = 1,
    ATTRIBUTE(TEXTURE_ALIGNMENT) = 512,
    ATTRIBUTE(TEXTURE_PITCH_ALIGNMENT) = 32,
    ATTRIBUTE(TOTAL_CONSTANT_MEMORY) = 64 * KIB,
    ATTRIBUTE(UNIFIED_ADDRESSING) = 1,
    ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = 1,
    ATTRIBUTE(WARP_SIZE) = 32,
};

CUresult cuDeviceGetCount(int *ret_count) {
    ENTER();
    return ANSWER(ret_count, gpus_visible());
}

CUresult cuDeviceGet(CUdevice *ret_device, int ordinal) {
    ENTER();
    CHECK(device_check(ordinal));
    return ANSWER(ret_device, ordinal);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    ENTER();
    CHECK(device_check(device));
    REQUIRE(name && size > 0, INVALID_VALUE);
    snprintf(name, (size_t)size, "%s", gpu_of(device)->name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *ret_uuid, CUdevice device) {
    ENTER();
    CHECK(device_check(device));
    return ANSWER(ret_uuid, gpu_uuid(gpu_of(device)));
}

CUresult cuDeviceGetPCIBusId(char *text, int size, CUdevice device) {
    ENTER();
    CHECK(device_check(device));
    REQUIRE(text && size > 0, INVALID_VALUE);
    snprintf(text, (size_t)size, "0000:%02X:00.0", gpu_of(device)->bus);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *ret_size, CUdevice device) {
    ENTER();
    CHECK(device_check(device));
    return ANSWER(ret_size, gpus_host()->memory);
}

static int attribute_of(const struct gpu *gpu, CUdevice_attribute attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return (int)gpu->capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return (int)gpu->capability % 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        return gpus_host()->is_exclusive ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS
                                         : CU_COMPUTEMODE_DEFAULT;
    case CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK:
        return gpu_decompresses(gpu) ? CU_MEM_DECOMPRESS_ALGORITHM_DEFLATE : 0;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
        return (int)setting_number("SIMCUDA_NVSWITCH", 0, 1);
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        return (int)gpu->bus;
    default:
        return attributes[attribute];
    }
}

CUresult cuDeviceGetAttribute(int *ret_value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    CHECK(device_check(device));
    REQUIRE(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX, INVALID_VALUE);
    return ANSWER(ret_value, attribute_of(gpu_of(device), attribute));
}

CUresult cuDeviceCanAccessPeer(int *ret_can, CUdevice device, CUdevice peer) {
    ENTER();
    CHECK(device_check(device));
    CHECK(device_check(peer));
    return ANSWER(ret_can, device != peer);
}
