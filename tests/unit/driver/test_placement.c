/* Memory that is not on the device that uses it: managed, on a peer, or on the host. */
#include "tests/programs/kernels.h"
#include "tests/unit/driver/fixture.h"

#define SIZE (4 * MIB)

static const CUmemLocation first_device = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0};
static const CUmemLocation second_device = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 1};
static const CUmemLocation host = {.type = CU_MEM_LOCATION_TYPE_HOST_NUMA, .id = 0};

static void start_with_two_devices(void) {
    setenv("SIMCUDA_DEVICES", "2", true);
    start();
}

TestSuite(placement, .init = start_with_two_devices);

static CUresult fill(CUdeviceptr data, uint64_t size) {
    uint64_t count = size / 4;
    OK(LAUNCH("fill", NULL, &data, &count, &(uint32_t){1}));
    return cuCtxSynchronize();
}

static CUdeviceptr map_new(CUmemLocation location) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    OK(cuMemAddressReserve(&address, SIZE, 0, 0, 0));
    OK(cuMemCreate(&handle, SIZE, &properties, 0));
    OK(cuMemMap(address, SIZE, 0, handle, 0));
    OK(cuMemRelease(handle));
    return address;
}

static CUresult grant(CUdeviceptr address, CUmemLocation location) {
    CUmemAccessDesc access = {location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cuMemSetAccess(address, SIZE, &access, 1);
}

static CUdeviceptr allocate_on_peer(CUcontext *ret_peer) {
    OK(cuDevicePrimaryCtxRetain(ret_peer, 1));
    OK(cuCtxSetCurrent(*ret_peer));
    CUdeviceptr address = allocate(4);
    OK(cuCtxSetCurrent(context));
    return address;
}

Test(placement, managed_memory_counts_against_the_device_while_it_is_there) {
    size_t before = free_memory();
    CUdeviceptr managed;
    OK(cuMemAllocManaged(&managed, SIZE, CU_MEM_ATTACH_GLOBAL));
    cr_assert_eq(free_memory(), before - SIZE);
    OK(cuMemPrefetchAsync(managed, SIZE, host, 0, NULL));
    OK(cuCtxSynchronize());
    cr_assert_eq(free_memory(), before);
    OK(fill(managed, SIZE));
    cr_assert_eq(free_memory(), before - SIZE);
    cr_assert_eq(*(uint32_t *)managed, filled_word(0, 1));
    OK(cuMemFree(managed));
    cr_assert_eq(free_memory(), before);
}

Test(placement, peer_access_dies_with_the_peer_s_context) {
    CUcontext peer;
    CUdeviceptr far = allocate_on_peer(&peer), near = allocate(4);
    OK(cuCtxEnablePeerAccess(peer, 0));
    OK(fill(far, 4));
    OK(cuMemcpyPeer(near, context, far, peer, 4));
    cr_assert_eq(word_at(near), filled_word(0, 1));

    OK(cuDevicePrimaryCtxReset(1));
    far = allocate_on_peer(&peer);
    FAILS(PEER_ACCESS_NOT_ENABLED, cuCtxDisablePeerAccess(peer));
    FAILS(ILLEGAL_ADDRESS, fill(far, 4));
}

Test(placement, a_peer_s_mapping_needs_a_grant) {
    CUdeviceptr granted = map_new(second_device), withheld = map_new(second_device);
    OK(grant(granted, first_device));
    OK(grant(withheld, second_device));
    FAILS(NOT_SUPPORTED, grant(withheld, host));
    OK(fill(granted, 4));
    FAILS(ILLEGAL_ADDRESS, fill(withheld, 4));
}

Test(placement, memory_created_on_the_host_takes_none_of_the_device) {
    size_t before = free_memory();
    CUdeviceptr address = map_new(host);
    cr_assert_eq(free_memory(), before);
    OK(grant(address, first_device));
    OK(fill(address, 4));
    OK(grant(address, host));
    cr_assert_eq(*(uint32_t *)address, filled_word(0, 1));
    OK(cuMemUnmap(address, SIZE));
    cr_assert(!read_if_mapped(&(char){0}, address, 1));
}
