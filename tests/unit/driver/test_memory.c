#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/driver/fixture.h"

Test(memory, fresh_memory_holds_garbage_and_runs_out, .init = start) {
    size_t before = free_memory();
    CUdeviceptr large = allocate(12 * GIB), another;
    cr_assert(word_at(large) && word_at(large + 11 * GIB));
    cr_assert_eq(free_memory(), before - 12 * GIB);
    FAILS(OUT_OF_MEMORY, cuMemAlloc(&another, 12 * GIB));
    OK(cuMemsetD8(large + 1, 0, 12 * GIB - 1));
    cr_assert(word_at(large) == 0xdb && word_at(large + 11 * GIB) == 0);
    OK(cuMemFree(large));
    cr_assert_eq(free_memory(), before);
}

Test(memory, a_copy_stays_inside_a_live_allocation, .init = start) {
    char bytes[101];
    CUdeviceptr address = allocate(100);
    FAILS(INVALID_VALUE, cuMemcpyDtoH(bytes, address, sizeof bytes));
    OK(cuMemFree(address));
    FAILS(INVALID_VALUE, cuMemcpyDtoH(bytes, address, 1));
    FAILS(INVALID_VALUE, cuMemcpy((CUdeviceptr)bytes, address, 1));
    FAILS(INVALID_VALUE, cuMemFree(address));
}

Test(memory, rows_are_copied_and_set_by_pitch, .init = start) {
    CUdeviceptr address;
    size_t pitch;
    OK(cuMemAllocPitch(&address, &pitch, 4, 2, 4));
    OK(cuMemsetD2D16(address, pitch, 0x6261, 2, 2));
    OK(cuMemcpyHtoDAsync(address + pitch, "xy", 2, NULL));
    char text[9] = "";
    OK(cuMemcpy2D(&(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                   .srcDevice = address,
                                   .srcPitch = pitch,
                                   .dstMemoryType = CU_MEMORYTYPE_HOST,
                                   .dstHost = text,
                                   .dstPitch = 4,
                                   .WidthInBytes = 4,
                                   .Height = 2}));
    cr_assert_str_eq(text, "ababxyab");
}

Test(memory, a_kernel_s_fault_sticks_until_a_reset, .init = start) {
    CUdeviceptr address = allocate(4);
    OK(cuMemFree(address));
    OK(LAUNCH("count_up", NULL, &address));
    FAILS(ILLEGAL_ADDRESS, cuCtxSynchronize());
    FAILS(ILLEGAL_ADDRESS, cuMemAlloc(&address, 4));
    OK(cuDevicePrimaryCtxReset(0));
    start();
    OK(cuCtxSynchronize());
}

Test(memory, a_mapping_needs_access_and_outlives_its_handle_and_a_reset, .init = start) {
    const size_t size = 2 * MIB;
    const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0};
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = device};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    OK(cuMemAddressReserve(&address, size, 0, 0, 0));
    OK(cuMemCreate(&handle, size, &properties, 0));
    OK(cuMemMap(address, size, 0, handle, 0));
    OK(cuMemRelease(handle));
    FAILS(INVALID_VALUE, cuMemRelease(handle));
    FAILS(INVALID_VALUE, cuMemsetD32(address, 7, 1));
    OK(cuMemSetAccess(address, size, &(CUmemAccessDesc){device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
                      1));
    OK(cuMemsetD32(address, 7, 1));
    OK(cuCtxSynchronize());

    OK(cuDevicePrimaryCtxReset(0));
    start();
    cr_assert_eq(word_at(address), 7);
    size_t before = free_memory();
    FAILS(INVALID_VALUE, cuMemAddressFree(address, size));
    OK(cuMemUnmap(address, size));
    cr_assert_eq(free_memory(), before + size);
}

static bool gets_the_address_it_asks_for(void) {
    CUdeviceptr room, given;
    OK(cuInit(0));
    OK(cuMemAddressReserve(&room, GIB, 0, 0, 0));
    OK(cuMemAddressFree(room, GIB));
    OK(cuMemAddressReserve(&given, 2 * MIB, 0, room + GIB / 2, 0));
    return given == room + GIB / 2;
}

Test(memory, a_reservation_follows_its_hint) {
    cr_assert(gets_the_address_it_asks_for());
}

Test(memory, a_reservation_is_misplaced_on_request) {
    setenv("SIMCUDA_MISPLACE", "1", true);
    cr_assert(!gets_the_address_it_asks_for());
}

/* Stops itself once it holds the memory. */
static void run_filler(void) {
    CUdeviceptr address;
    if (cuInit(0) || cuCtxCreate(&context, NULL, 0, 0) || cuMemAlloc(&address, 10 * GIB))
        _exit(1);
    raise(SIGSTOP);
    _exit(0);
}

Test(memory, a_killed_process_s_share_of_the_device_comes_back) {
    char path[] = "/tmp/simcuda-test-XXXXXX";
    close(mkstemp(path));
    setenv("SIMCUDA_DEVICE_FILE", path, true);
    pid_t filler = fork();
    if (filler == 0)
        run_filler();
    int status;
    cr_assert(waitpid(filler, &status, WUNTRACED) == filler && WIFSTOPPED(status));

    start();
    CUdeviceptr address;
    CUresult while_filled = cuMemAlloc(&address, 10 * GIB);
    kill(filler, SIGKILL);
    waitpid(filler, NULL, 0);
    unlink(path);
    FAILS(OUT_OF_MEMORY, while_filled);
    OK(cuMemAlloc(&address, 10 * GIB));
}
