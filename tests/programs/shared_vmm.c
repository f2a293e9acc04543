/* The workload, beside one mapping of VMM memory on the host. */
#include "harness/workload.h"

#define SIZE (2 * MIB)

static const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
static CUmemGenericAllocationHandle handle;
static CUdeviceptr window;
static CUfunction fill, mix;
static uint32_t turn;

static void map(void) {
    CHECK(cuMemAddressReserve(&window, SIZE, 0, 0, 0));
    CHECK(cuMemMap(window, SIZE, 0, handle, 0));
    CHECK(cuMemSetAccess(window, SIZE,
                         &(CUmemAccessDesc){device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
}

static void create(CUmemLocation location, CUmemAllocationHandleType type) {
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED, .requestedHandleTypes = type, .location = location};
    CHECK(cuMemCreate(&handle, SIZE, &properties, 0));
    map();
    launch_over(fill, NULL, window, SIZE, 1);
    CHECK(cuCtxSynchronize());
}

static void on_host(void) {
    create((CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST_NUMA}, CU_MEM_HANDLE_TYPE_NONE);
}

static void mix_window(void) {
    static uint32_t copy[SIZE / sizeof(uint32_t)];
    launch_over(mix, NULL, window, SIZE, ++turn);
    CHECK(cuCtxSynchronize());
    CHECK(cuMemcpy((uintptr_t)copy, window, SIZE));
    report(digest_host(copy, SIZE), "digest");
}

static void release(void) {
    CHECK(cuMemUnmap(window, SIZE));
    CHECK(cuMemRelease(handle));
    CHECK(cuMemAddressFree(window, SIZE));
}

int main(void) {
    workload_open();
    CUmodule module = load_kernels();
    fill = function_of(module, "fill");
    mix = function_of(module, "mix");
    return serve(COMMANDS({"on_host", on_host}, {"mix", mix_window}, {"release", release}),
                 workload_commands);
}
