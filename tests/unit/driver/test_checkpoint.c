/* The driver's checkpoint, memory that processes share, and the host's GPUs. */
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/driver/fixture.h"

#define DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define EXPECT_STATE(pid, name) cr_assert_eq(state_of(pid), CU_PROCESS_STATE_##name)

static char device_file[] = "/tmp/simcuda-test-XXXXXX";
static pid_t child;

static void share_the_device(void) {
    close(mkstemp(device_file));
    setenv("SIMCUDA_DEVICE_FILE", device_file, true);
}

static void end_child(void) {
    if (child > 0 && kill(child, SIGKILL) == 0)
        waitpid(child, NULL, 0);
    child = 0;
}

static void clean_up(void) {
    end_child();
    unlink(device_file);
}

TestSuite(checkpoint, .init = share_the_device, .fini = clean_up, .timeout = 60);

/* Returns once the child has a context and this much memory. Call it before cuInit. */
static void start_child(size_t size) {
    int ready[2];
    cr_assert(pipe(ready) == 0);
    if ((child = fork()) == 0) {
        CUdeviceptr address;
        if (!cuInit(0) && !cuCtxCreate(&context, NULL, 0, 0) && !cuMemAlloc(&address, size) &&
            write(ready[1], "", 1) == 1)
            pause();
        _exit(1);
    }
    close(ready[1]);
    cr_assert(read(ready[0], &(char){0}, 1) == 1);
}

static CUprocessState state_of(pid_t pid) {
    CUprocessState state;
    OK(cuCheckpointProcessGetState(pid, &state));
    return state;
}

static void check_out(pid_t pid) {
    OK(cuCheckpointProcessLock(pid, NULL));
    OK(cuCheckpointProcessCheckpoint(pid, NULL));
}

static void check_in(pid_t pid) {
    OK(cuCheckpointProcessRestore(pid, NULL));
    OK(cuCheckpointProcessUnlock(pid, NULL));
}

static CUmemGenericAllocationHandle create_exportable(size_t size) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = DESCRIPTOR,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemGenericAllocationHandle handle;
    OK(cuMemCreate(&handle, size, &properties, 0));
    return handle;
}

/* The mapping alone keeps the memory. */
static CUdeviceptr map_and_release(CUmemGenericAllocationHandle handle, size_t size) {
    CUdeviceptr address;
    CUmemAccessDesc grant = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0},
                             CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cuMemAddressReserve(&address, size, 0, 0, 0));
    OK(cuMemMap(address, size, 0, handle, 0));
    OK(cuMemSetAccess(address, size, &grant, 1));
    OK(cuMemRelease(handle));
    return address;
}

Test(checkpoint, exported_memory_lives_while_anything_holds_it) {
    start();
    size_t before = free_memory();
    CUmemGenericAllocationHandle handle = create_exportable(GIB);
    int fd;
    OK(cuMemExportToShareableHandle(&fd, handle, DESCRIPTOR, 0));
    CUdeviceptr first = map_and_release(handle, GIB);
    OK(cuMemsetD32(first + MIB, 7, 1));
    OK(cuCtxSynchronize());
    OK(cuMemUnmap(first, GIB));
    cr_assert_eq(free_memory(), before - GIB);

    FAILS(UNKNOWN, cuMemImportFromShareableHandle(&handle, (void *)2, DESCRIPTOR));
    OK(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd, DESCRIPTOR));
    close(fd);
    CUdeviceptr second = map_and_release(handle, GIB);
    cr_assert_eq(word_at(second + MIB), 7);
    cr_assert_eq(free_memory(), before - GIB);
    OK(cuMemUnmap(second, GIB));
    cr_assert_eq(free_memory(), before);
}

Test(checkpoint, another_process_gives_its_memory_back_and_takes_it_again) {
    start_child(10 * GIB);
    start();
    size_t before = free_memory();
    int tid;
    OK(cuCheckpointProcessGetRestoreThreadId(child, &tid));
    cr_assert(tid != child && tgkill(child, tid, 0) == 0);
    FAILS(ILLEGAL_STATE, cuCheckpointProcessCheckpoint(child, NULL));
    check_out(child);
    EXPECT_STATE(child, CHECKPOINTED);
    cr_assert_gt(free_memory(), before + 10 * GIB);
    FAILS(ILLEGAL_STATE, cuCheckpointProcessUnlock(child, NULL));
    check_in(child);
    EXPECT_STATE(child, RUNNING);
    cr_assert_eq(free_memory(), before);
    FAILS(NOT_INITIALIZED, cuCheckpointProcessLock(getppid(), NULL));
}

Test(checkpoint, a_restore_that_lacks_memory_fails_for_good) {
    start_child(10 * GIB);
    check_out(child);
    start();
    CUdeviceptr filler = allocate(10 * GIB);
    FAILS(OUT_OF_MEMORY, cuCheckpointProcessRestore(child, NULL));
    OK(cuMemFree(filler));
    FAILS(ILLEGAL_STATE, cuCheckpointProcessRestore(child, NULL));
    EXPECT_STATE(child, FAILED);
}

Test(checkpoint, exclusive_mode_admits_one_process_at_a_time) {
    setenv("SIMCUDA_EXCLUSIVE", "1", true);
    start_child(MIB);
    OK(cuInit(0));
    FAILS(DEVICE_UNAVAILABLE, cuDevicePrimaryCtxRetain(&context, 0));
    check_out(child);
    start();
    FAILS(DEVICE_UNAVAILABLE, cuCheckpointProcessRestore(child, NULL));
}

Test(checkpoint, a_lock_times_out_while_work_runs) {
    start();
    volatile int *flag = hold(NULL);
    FAILS(NOT_READY, cuCheckpointProcessLock(getpid(), &(CUcheckpointLockArgs){.timeoutMs = 10}));
    EXPECT_STATE(getpid(), RUNNING);
    *flag = 1;
    OK(cuCheckpointProcessLock(getpid(), NULL));
}

static void *count_devices(void *has_returned) {
    *(atomic_bool *)has_returned = cuDeviceGetCount(&(int){0}) == CUDA_SUCCESS;
    return NULL;
}

Test(checkpoint, calls_wait_for_the_unlock) {
    start();
    check_out(getpid());
    pthread_t thread;
    atomic_bool has_returned = false;
    cr_assert(thread_start(&thread, count_devices, &has_returned) == 0);
    OK(cuCheckpointProcessRestore(getpid(), NULL));
    sleep_ns(20 * NS_PER_MS);
    cr_assert(!has_returned);
    OK(cuCheckpointProcessUnlock(getpid(), NULL));
    pthread_join(thread, NULL);
    cr_assert(has_returned);
}

Test(checkpoint, graphs_survive_it_but_not_a_reset) {
    start();
    CUdeviceptr words = allocate(8);
    CUstream stream = new_stream(0);
    CUgraph graph;
    CUgraphExec runnable;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuMemsetD32Async(words, 9, 1, stream));
    OK(cuMemcpyDtoDAsync(words + 4, words, 4, stream));
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiate(&runnable, graph, 0));
    check_out(getpid());
    check_in(getpid());
    OK(cuGraphLaunch(runnable, stream));
    cr_assert_eq(word_at(words + 4), 9);
    OK(cuDevicePrimaryCtxReset(0));
    start();
    FAILS(INVALID_HANDLE, cuGraphLaunch(runnable, NULL));
}

Test(checkpoint, managed_memory_stops_it_and_exported_memory_its_restore) {
    start();
    CUdeviceptr managed;
    OK(cuMemAllocManaged(&managed, 4, CU_MEM_ATTACH_GLOBAL));
    OK(cuCheckpointProcessLock(getpid(), NULL));
    FAILS(NOT_SUPPORTED, cuCheckpointProcessCheckpoint(getpid(), NULL));
    OK(cuCheckpointProcessUnlock(getpid(), NULL));
    OK(cuMemFree(managed));
    OK(cuMemExportToShareableHandle(&(int){0}, create_exportable(2 * MIB), DESCRIPTOR, 0));
    check_out(getpid());
    FAILS(INVALID_VALUE, cuCheckpointProcessRestore(getpid(), NULL));
}

static CUuuid uuid_of(CUdevice device) {
    CUuuid uuid;
    OK(cuDeviceGetUuid(&uuid, device));
    return uuid;
}

static int bus_of(CUdevice device) {
    int bus;
    OK(cuDeviceGetAttribute(&bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
    return bus;
}

static CUresult restore_with(CUcheckpointGpuPair *pairs, unsigned count) {
    CUcheckpointRestoreArgs arguments = {.gpuPairs = pairs, .gpuPairsCount = count};
    return cuCheckpointProcessRestore(getpid(), &arguments);
}

Test(checkpoint, pairs_must_be_complete_and_of_one_chip) {
    setenv("SIMCUDA_GPUS", "0,1:::77,2:Other GPU:80", true);
    start();
    CUuuid a = uuid_of(0), b = uuid_of(1), other = uuid_of(2);
    check_out(getpid());
    FAILS(INVALID_VALUE, restore_with((CUcheckpointGpuPair[]){{a, b}}, 1));
    FAILS(INVALID_VALUE, restore_with((CUcheckpointGpuPair[]){{a, b}, {b, b}, {other, other}}, 3));
    FAILS(INVALID_VALUE, restore_with((CUcheckpointGpuPair[]){{a, other}, {b, b}, {other, a}}, 3));
    OK(restore_with((CUcheckpointGpuPair[]){{a, b}, {b, a}, {other, other}}, 3));
    OK(cuCheckpointProcessUnlock(getpid(), NULL));
    cr_assert_eq(bus_of(0), 77);
}

Test(checkpoint, a_restore_meets_the_gpus_of_the_host_file) {
    unsetenv("SIMCUDA_DEVICE_FILE");
    setenv("SIMCUDA_HOST_FILE", device_file, true);
    start();
    check_out(getpid());
    FILE *file = fopen(device_file, "w");
    cr_assert(file && fputs("SIMCUDA_GPUS=5\n", file) >= 0 && fclose(file) == 0);
    FAILS(INVALID_VALUE, restore_with(NULL, 0));
    cr_assert(truncate(device_file, 0) == 0);
    check_in(getpid());
}

Test(checkpoint, visible_devices_are_named_by_index_or_uuid) {
    setenv("SIMCUDA_DEVICES", "4", true);
    setenv("CUDA_VISIBLE_DEVICES", "3,GPU-74696d75-6c61,9,0", true);
    OK(cuInit(0));
    int count;
    OK(cuDeviceGetCount(&count));
    cr_assert(count == 2 && bus_of(0) == 4 && bus_of(1) == 2);
}
