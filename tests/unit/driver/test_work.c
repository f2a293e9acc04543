#include "tests/programs/kernels.h"
#include "tests/unit/driver/fixture.h"

Test(work, the_legacy_stream_holds_back_blocking_streams_only, .init = start) {
    CUstream blocking = new_stream(0), independent = new_stream(CU_STREAM_NON_BLOCKING);
    volatile int *flag = hold(NULL);
    OK(launch("nop", blocking, NULL));
    OK(launch("nop", independent, NULL));
    OK(cuStreamSynchronize(independent));
    FAILS(NOT_READY, cuStreamQuery(blocking));
    *flag = 1;
    OK(cuStreamSynchronize(blocking));
}

static void *synchronise_own_stream(void *ret_status) {
    cuCtxSetCurrent(context);
    *(CUresult *)ret_status = cuStreamSynchronize(CU_STREAM_PER_THREAD);
    return NULL;
}

Test(work, each_thread_has_its_own_default_stream, .init = start) {
    volatile int *flag = hold(CU_STREAM_PER_THREAD);
    pthread_t thread;
    CUresult status = CUDA_ERROR_UNKNOWN;
    cr_assert_eq(thread_start(&thread, synchronise_own_stream, &status), 0);
    pthread_join(thread, NULL);
    OK(status);
    FAILS(NOT_READY, cuStreamQuery(CU_STREAM_PER_THREAD));
    *flag = 1;
}

Test(work, an_event_orders_two_streams, .init = start) {
    CUstream first = new_stream(0), second = new_stream(0);
    CUdeviceptr data = allocate(MIB);
    uint64_t count = MIB / 4;
    uint32_t seed = 3;
    CUevent event;
    OK(cuEventCreate(&event, 0));
    volatile int *flag = hold(first);
    OK(LAUNCH("fill", first, &data, &count, &seed));
    OK(cuEventRecord(event, first));
    OK(cuStreamWaitEvent(second, event, 0));
    OK(LAUNCH("mix", second, &data, &count, &seed));
    OK(cuStreamDestroy(first));
    FAILS(NOT_READY, cuEventQuery(event));
    *flag = 1;
    cr_assert_eq(word_at(data + MIB - 4),
                 mixed_word(filled_word(count - 1, seed), count - 1, seed));
}

Test(work, a_reset_ends_running_work, .init = start) {
    hold(new_stream(0));
    OK(cuDevicePrimaryCtxReset(0));
    start();
    OK(cuCtxSynchronize());
}

Test(work, captured_work_runs_at_each_launch_of_its_graph, .init = start) {
    CUstream stream = new_stream(0);
    CUdeviceptr out = allocate(4);
    CUgraph graph;
    CUgraphExec executable;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(LAUNCH("count_up", stream, &out));
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiate(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    for (int i = 0; i < 3; i++)
        OK(cuGraphLaunch(executable, stream));
    cr_assert_eq(word_at(out), 3);
}

static CUresult allocate_a_word(void) {
    CUdeviceptr address;
    return cuMemAlloc(&address, 4);
}

static CUresult allocate_relaxed(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    CUresult result = allocate_a_word();
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    return result;
}

static int allocate_as_second_worker(void *ret_status, unsigned worker) {
    if (worker == 1 && cuCtxSetCurrent(context) == CUDA_SUCCESS)
        *(CUresult *)ret_status = allocate_a_word();
    return 0;
}

static CUresult allocate_on_another_thread(void) {
    CUresult status = CUDA_ERROR_UNKNOWN;
    cr_assert_eq(run_parallel(2, allocate_as_second_worker, &status), 0);
    return status;
}

static bool breaks_capture(CUstreamCaptureMode mode, CUresult (*call)(void)) {
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    OK(cuStreamBeginCapture(stream, mode));
    bool breaks = call() == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    EXPECT(breaks ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS,
           cuStreamEndCapture(stream, &graph));
    return breaks;
}

Test(work, the_capture_mode_decides_which_calls_break_a_capture, .init = start) {
    for (CUstreamCaptureMode mode = 0; mode <= CU_STREAM_CAPTURE_MODE_RELAXED; mode++) {
        cr_assert(breaks_capture(mode, cuCtxSynchronize));
        cr_assert(!breaks_capture(mode, allocate_relaxed));
        cr_assert_eq(breaks_capture(mode, allocate_a_word), mode != CU_STREAM_CAPTURE_MODE_RELAXED);
        cr_assert_eq(breaks_capture(mode, allocate_on_another_thread),
                     mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
    }
}
