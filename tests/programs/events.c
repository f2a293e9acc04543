/* Events that are timed, untimed and never recorded. */
#include "harness/gpu.h"

static CUevent start, stop, later, untimed, unrecorded;

static void record(CUevent event) {
    CHECK(cuEventRecord(event, NULL));
    CHECK(cuEventSynchronize(event));
}

static void step(void) {
    float ms;
    REPORT_STATUS(cuEventQuery(stop));
    REPORT_STATUS(cuEventQuery(untimed));
    REPORT_STATUS(cuEventQuery(unrecorded));
    REPORT_STATUS(cuEventSynchronize(stop));
    REPORT_STATUS(cuStreamWaitEvent(NULL, untimed, 0));
    REPORT_STATUS(cuEventElapsedTime(&ms, start, stop));
    REPORT_STATUS(cuEventElapsedTime(&ms, start, untimed));
    REPORT_STATUS(cuEventElapsedTime(&ms, start, unrecorded));
}

static void report_between(CUevent first, CUevent second, const char *name) {
    float ms;
    CHECK(cuEventElapsedTime(&ms, first, second));
    EXPECT(ms >= 0);
    report((uint64_t)(ms * 1000), "%s", name);
}

static void measure(void) {
    record(later);
    report_between(start, stop, "kernel_us");
    report_between(stop, later, "since_us");
}

int main(void) {
    open_gpu();
    CUfunction slow_fill = function_of(load_kernels(), "slow_fill");
    CUdeviceptr word = allocate(sizeof(uint32_t));
    start = new_event(CU_EVENT_DEFAULT);
    stop = new_event(CU_EVENT_BLOCKING_SYNC);
    later = new_event(CU_EVENT_DEFAULT);
    untimed = new_event(CU_EVENT_DISABLE_TIMING);
    unrecorded = new_event(CU_EVENT_DEFAULT);
    record(start);
    launch(slow_fill, NULL, ARGUMENTS(&word, &(uint64_t){1}, &(uint32_t){1}, &(uint32_t){20}));
    record(stop);
    record(untimed);
    return serve(COMMANDS({"step", step}, {"measure", measure}), NULL);
}
