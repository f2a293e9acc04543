/* Usage: one member of a team. As NCCL's ranks do, they each export VMM memory, import the others',
 * and queue work that waits for each other's. RANK_MEMORY may be `host`, or `pool` for a
 * stream-ordered pool's block. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "harness/gpu.h"
#include "team.h"

#define SIZE (2 * MIB)
#define DATA_OFFSET 256 /* after the count of collectives that its owner has begun */
#define DATA_SIZE (4 * KIB)
#define AS_DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define QUEUED_MAX 8

static CUcontext context;
static CUdevice device;
static CUfunction fill, mix;
static CUstream stream;
static CUdeviceptr scratch;
static struct buffer {
    CUmemGenericAllocationHandle handle;
    CUmemoryPool pool;
    CUdeviceptr address;
} buffers[TEAM_MAX];
static size_t own, count;
static uint32_t collectives;
static pthread_t runner;
static int received;

static bool uses(const char *memory) {
    return strcmp(getenv("RANK_MEMORY") ?: "", memory) == 0;
}

static void map(struct buffer *buffer) {
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK(cuMemAddressReserve(&buffer->address, SIZE, 0, 0, 0));
    CHECK(cuMemMap(buffer->address, SIZE, 0, buffer->handle, 0));
    CHECK(cuMemSetAccess(buffer->address, SIZE, &access, 1));
}

static void create(struct buffer *buffer) {
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    if (uses("pool")) {
        CHECK(cuMemPoolCreate(&buffer->pool,
                              &(CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                                .handleTypes = AS_DESCRIPTOR,
                                                .location = location}));
        CHECK(cuMemAllocFromPoolAsync(&buffer->address, SIZE, buffer->pool, NULL));
        return;
    }
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = AS_DESCRIPTOR,
        .location =
            uses("host") ? (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST_NUMA} : location};
    CHECK(cuMemCreate(&buffer->handle, SIZE, &properties, 0));
    map(buffer);
}

/* start RANK RANKS DEVICE */
static void start(void) {
    own = next_number();
    count = next_number();
    device = (CUdevice)next_number();
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CUmodule module = load_kernels();
    fill = function_of(module, "fill");
    mix = function_of(module, "mix");
    stream = new_stream();
    scratch = allocate(DATA_SIZE);
    create(&buffers[own]);
    CHECK(cuMemsetD8(buffers[own].address, 0, SIZE));
    launch_over(fill, NULL, buffers[own].address + DATA_OFFSET, SIZE - DATA_OFFSET, own + 1);
    CHECK(cuCtxSynchronize());
}

static void export(void) {
    int fd;
    CUmemPoolPtrExportData block;
    CHECK(uses("pool") ? cuMemPoolExportToShareableHandle(&fd, buffers[own].pool, AS_DESCRIPTOR, 0)
                       : cuMemExportToShareableHandle(&fd, buffers[own].handle, AS_DESCRIPTOR, 0));
    EXPECT(close(team_pass(fd)) == 0);
    if (uses("pool")) {
        CHECK(cuMemPoolExportPointer(&block, buffers[own].address));
        EXPECT(send(TEAM_SENDING_END, &block, sizeof block, 0) == sizeof block);
    }
}

static void receive(void) {
    received = team_pass(-1);
}

static void import_block(struct buffer *buffer) {
    CUmemPoolPtrExportData block;
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    EXPECT(recv(TEAM_RECEIVING_END, &block, sizeof block, 0) == sizeof block);
    CHECK(cuMemPoolSetAccess(buffer->pool, &access, 1));
    CHECK(cuMemPoolImportPointer(&buffer->address, buffer->pool, &block));
}

/* import RANK */
static void import(void) {
    struct buffer *buffer = &buffers[next_number()];
    if (!received)
        receive();
    int fd = received;
    received = 0;
    void *shared = (void *)(intptr_t)fd;
    CUresult status =
        uses("pool") ? cuMemPoolImportFromShareableHandle(&buffer->pool, shared, AS_DESCRIPTOR, 0)
                     : cuMemImportFromShareableHandle(&buffer->handle, shared, AS_DESCRIPTOR);
    report(status, "status");
    if (status == CUDA_SUCCESS)
        (uses("pool") ? import_block : map)(buffer);
    EXPECT(close(fd) == 0);
}

/* release RANK */
static void release(void) {
    const struct buffer *buffer = &buffers[next_number()];
    if (uses("pool")) {
        CHECK(cuMemFreeAsync(buffer->address, NULL));
        CHECK(cuMemPoolDestroy(buffer->pool));
        return;
    }
    CHECK(cuMemUnmap(buffer->address, SIZE));
    CHECK(cuMemRelease(buffer->handle));
    CHECK(cuMemAddressFree(buffer->address, SIZE));
}

static void report_buffer(size_t rank) {
    CHECK(cuCtxSynchronize());
    report(digest_device(buffers[rank].address + DATA_OFFSET, SIZE - DATA_OFFSET), "%zu", rank);
}

/* mix RANK */
static void mix_buffer(void) {
    size_t rank = next_number();
    launch_over(mix, NULL, buffers[rank].address + DATA_OFFSET, DATA_SIZE, own + 1);
    report_buffer(rank);
}

/* Each changes the next one's memory in turn, so no two write to the same at once. */
static void queue_collective(void) {
    size_t other = (own + ++collectives) % count;
    CHECK(cuStreamWriteValue32(stream, buffers[own].address, collectives, 0));
    for (size_t rank = 0; rank < count; rank++)
        CHECK(cuStreamWaitValue32(stream, buffers[rank].address, collectives,
                                  CU_STREAM_WAIT_VALUE_GEQ));
    launch_over(mix, stream, buffers[other].address + DATA_OFFSET, DATA_SIZE, collectives);
}

/* The first rank keeps its queue full, and the others are slow, so it is always ahead. */
static void *run_collectives(void *argument) {
    uint64_t total = (uintptr_t)argument;
    CUevent events[QUEUED_MAX];
    CHECK(cuCtxSetCurrent(context));
    for (size_t i = 0; i < QUEUED_MAX; i++)
        events[i] = new_event(CU_EVENT_DISABLE_TIMING);
    while (collectives < total) {
        CUevent oldest = events[collectives % QUEUED_MAX];
        CHECK(cuEventSynchronize(oldest));
        for (int i = 0; i < 3; i++)
            launch_over(fill, stream, scratch, DATA_SIZE, collectives);
        queue_collective();
        CHECK(cuEventRecord(oldest, stream));
        if (own && access("hurry", F_OK) < 0)
            sleep_ns(20 * NS_PER_MS);
    }
    CHECK(cuStreamSynchronize(stream));
    return NULL;
}

/* run COLLECTIVES. They go slowly until a file named `hurry` appears. */
static void run(void) {
    EXPECT(pthread_create(&runner, NULL, run_collectives, (void *)next_number()) == 0);
}

static void join(void) {
    EXPECT(pthread_join(runner, NULL) == 0);
}

static void peek(void) {
    report_buffer(next_number());
}

int main(void) {
    CHECK(cuInit(0));
    return serve(COMMANDS({"start", start}, {"export", export}, {"receive", receive},
                          {"import", import}, {"release", release}, {"mix", mix_buffer},
                          {"peek", peek}, {"run", run}, {"join", join}),
                 NULL);
}
