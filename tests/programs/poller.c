/* The plain workload, beside the kind of questions that watchdogs and monitors ask. */
#include <stdatomic.h>

#include "harness/workload.h"

static CUcontext context;
static CUstream stream;
static CUevent event;
static atomic_ullong rounds;
static atomic_bool stops;
static pthread_t watchdog;

static void poll_once(void) {
    CUcontext current;
    CUdevice device;
    CUstreamCaptureStatus capture;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    unsigned flags;
    int active, count;
    size_t free_bytes, total;
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuCtxGetCurrent(&current));
    CHECK(cuCtxGetDevice(&device));
    CHECK(cuDeviceGetCount(&count));
    CHECK(cuDevicePrimaryCtxGetState(device, &flags, &active));
    CHECK(cuThreadExchangeStreamCaptureMode(&mode));
    CHECK(cuEventQuery(event));
    CHECK(cuThreadExchangeStreamCaptureMode(&mode));
    CHECK(cuStreamQuery(stream));
    CHECK(cuStreamIsCapturing(NULL, &capture));
    CHECK(cuMemGetInfo(&free_bytes, &total));
    EXPECT(current == context && device == 0 && count > 0 && active);
    EXPECT(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL && capture == CU_STREAM_CAPTURE_STATUS_NONE);
    EXPECT(free_bytes > 0 && free_bytes < total);
}

static void *watch(void *argument) {
    for (; !stops; sleep_ns(NS_PER_MS / 4)) {
        poll_once();
        rounds++;
    }
    return argument;
}

static void start_watchdog(void) {
    EXPECT(pthread_create(&watchdog, NULL, watch, NULL) == 0);
}

static void await_rounds(void) {
    for (uint64_t wanted = rounds + 20; rounds < wanted;)
        sleep_ns(NS_PER_MS);
}

static void *poll_then_allocate(void *argument) {
    CUcontext current;
    CHECK(cuCtxGetCurrent(&current));
    EXPECT(!current);
    poll_once();
    CUdeviceptr block = allocate(MIB);
    CHECK(cuMemsetD32(block, 7, 1));
    report(read_word(block), "word");
    CHECK(cuMemFree(block));
    return argument;
}

/* As a server that has a thread for each request. */
static void use_new_thread(void) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, poll_then_allocate, NULL) == 0);
    EXPECT(pthread_join(thread, NULL) == 0);
}

static void ask_badly(void) {
    REPORT_STATUS(cuCtxGetDevice(NULL));
}

static void allocate_at_exit(void) {
    CUdeviceptr block = allocate(MIB);
    CHECK(cuMemFree(block));
}

int main(void) {
    workload_open();
    EXPECT(atexit(allocate_at_exit) == 0); /* which must work, though it ends asleep */
    CHECK(cuCtxGetCurrent(&context));
    stream = new_stream();
    event = new_event(CU_EVENT_DEFAULT);
    CHECK(cuEventRecord(event, stream));
    CHECK(cuStreamSynchronize(stream));
    int status = serve(COMMANDS({"poll", poll_once}, {"watch", start_watchdog},
                                {"await_rounds", await_rounds}, {"new_thread", use_new_thread},
                                {"ask_badly", ask_badly}),
                       workload_commands);
    stops = true;
    if (rounds)
        EXPECT(pthread_join(watchdog, NULL) == 0);
    return status;
}
