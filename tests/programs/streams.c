/* Streams of every flag and priority, chained by an event, with work left queued after each step.
 */
#include "harness/gpu.h"

#define SIZE (256 * KIB)

static CUstream streams[4];
static CUevent baton;
static CUfunction mix, slow_fill;
static CUdeviceptr buffer, late;
static uint32_t seed;

static void describe(size_t index) {
    CUstreamAttrValue policy;
    unsigned flags;
    int priority;
    CHECK(cuStreamGetFlags(streams[index], &flags));
    CHECK(cuStreamGetPriority(streams[index], &priority));
    CHECK(
        cuStreamGetAttribute(streams[index], CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY, &policy));
    report(flags, "flags %zu", index);
    report(-priority, "urgency %zu", index);
    report(policy.syncPolicy, "policy %zu", index);
}

static void mix_through_config(CUstream stream) {
    const CUlaunchConfig config = {.gridDimX = 8,
                                   .gridDimY = 1,
                                   .gridDimZ = 1,
                                   .blockDimX = 128,
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .hStream = stream};
    uint64_t count = SIZE / sizeof(uint32_t);
    seed++;
    CHECK(cuLaunchKernelEx(&config, mix, ARGUMENTS(&buffer, &count, &seed), NULL));
    EXPECT(config.hStream == stream);
}

static void step(void) {
    for (size_t i = 0; i < COUNT_OF(streams); i++) {
        describe(i);
        CHECK(cuStreamWaitEvent(streams[i], baton, 0));
        mix_through_config(streams[i]);
        CHECK(cuEventRecord(baton, streams[i]));
    }
    CHECK(cuEventSynchronize(baton));
    report(digest_device(buffer, SIZE), "mixed");
    report(read_word(late), "late");
    launch(slow_fill, streams[1], ARGUMENTS(&late, &(uint64_t){1}, &seed, &(uint32_t){60}));
}

int main(void) {
    int least, greatest;
    open_gpu();
    CUmodule module = load_kernels();
    mix = function_of(module, "mix");
    slow_fill = function_of(module, "slow_fill");
    buffer = allocate(SIZE);
    late = allocate(sizeof(uint32_t));
    CHECK(cuMemsetD8(buffer, 1, SIZE));
    CHECK(cuMemsetD32(late, 0, 1));
    CHECK(cuCtxSynchronize());
    CHECK(cuCtxGetStreamPriorityRange(&least, &greatest));
    CHECK(cuStreamCreate(&streams[0], CU_STREAM_DEFAULT));
    streams[1] = new_stream();
    CHECK(cuStreamCreateWithPriority(&streams[2], CU_STREAM_DEFAULT, greatest));
    CHECK(cuStreamCreateWithPriority(&streams[3], CU_STREAM_NON_BLOCKING, least - 1));
    CHECK(cuStreamSetAttribute(streams[3], CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY,
                               &(CUstreamAttrValue){.syncPolicy = CU_SYNC_POLICY_YIELD}));
    baton = new_event(CU_EVENT_DISABLE_TIMING);
    return serve(COMMANDS({"step", step}), NULL);
}
