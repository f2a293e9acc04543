/* A context, a module, a stream and memory on each of two GPUs. The second's kernels use the
 * first's blocks, of which two are older than the peer access and two are newer. */
#include "harness/gpu.h"

static const size_t sizes[] = {3 * MIB, 6912, 2 * MIB, 1000};

static struct gpu {
    CUcontext context;
    CUfunction fill, mix, count_up;
    CUstream stream;
    CUevent event;
    CUdeviceptr counter, blocks[COUNT_OF(sizes)];
} gpus[2], *const owner = &gpus[0], *const peer = &gpus[1];

static uint32_t turn;

static struct gpu *enter(struct gpu *gpu) {
    CHECK(cuCtxSetCurrent(gpu->context));
    return gpu;
}

static void open_device(CUdevice device) {
    CHECK(cuDevicePrimaryCtxRetain(&gpus[device].context, device));
    struct gpu *gpu = enter(&gpus[device]);
    CUmodule module = load_kernels();
    gpu->fill = function_of(module, "fill");
    gpu->mix = function_of(module, "mix");
    gpu->count_up = function_of(module, "count_up");
    gpu->stream = new_stream();
    gpu->event = new_event(CU_EVENT_DISABLE_TIMING);
    CHECK(cuModuleGetGlobal(&gpu->counter, NULL, module, "counter"));
}

/* The GPUs take turns, so that their blocks are neighbours. */
static void allocate_blocks(size_t first, size_t count) {
    for (size_t i = first; i < first + count; i++) {
        for (size_t device = 0; device < COUNT_OF(gpus); device++) {
            struct gpu *gpu = enter(&gpus[device]);
            gpu->blocks[i] = allocate(sizes[i]);
            launch_over(gpu->fill, gpu->stream, gpu->blocks[i], sizes[i], ++turn);
            CHECK(cuCtxSynchronize());
        }
    }
}

static void digest(void) {
    for (size_t device = 0; device < COUNT_OF(gpus); device++) {
        struct gpu *gpu = enter(&gpus[device]);
        CHECK(cuCtxSynchronize());
        report(read_word(gpu->counter), "counter on %zu", device);
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            int ordinal;
            CHECK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                        gpu->blocks[i]));
            EXPECT(ordinal == (int)device);
            report(digest_device(gpu->blocks[i], sizes[i]), "block %zu on %zu", i, device);
        }
    }
}

static void mix_from(struct gpu *gpu, const struct gpu *holder) {
    enter(gpu);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        launch_over(gpu->mix, gpu->stream, holder->blocks[i], sizes[i], ++turn);
    launch(gpu->count_up, gpu->stream, ARGUMENTS(&gpu->blocks[1]));
}

static void step(void) {
    mix_from(owner, owner);
    CHECK(cuEventRecord(owner->event, owner->stream));
    CHECK(cuStreamWaitEvent(enter(peer)->stream, owner->event, 0));
    mix_from(peer, owner);
    mix_from(peer, peer);
    CHECK(cuMemcpyPeerAsync(peer->blocks[0], peer->context, owner->blocks[2], owner->context, KIB,
                            peer->stream));
    CHECK(cuStreamSynchronize(peer->stream));
    digest();
}

static void renew_blocks(void) {
    for (size_t device = 0; device < COUNT_OF(gpus); device++)
        for (size_t i = 2; i < COUNT_OF(sizes); i++)
            CHECK(cuMemFree(enter(&gpus[device])->blocks[i]));
    allocate_blocks(2, 2);
}

/* The access is there in one direction only. */
static void regrant(void) {
    enter(owner);
    REPORT_STATUS(cuCtxDisablePeerAccess(peer->context));
    enter(peer);
    REPORT_STATUS(cuCtxEnablePeerAccess(owner->context, 0));
    REPORT_STATUS(cuCtxDisablePeerAccess(owner->context));
    REPORT_STATUS(cuCtxEnablePeerAccess(owner->context, 0));
}

static void copy_by_address(void) {
    const size_t size = sizes[1];
    REPORT_STATUS(cuMemcpy(peer->blocks[0], owner->blocks[1], size));
    REPORT_STATUS(cuMemcpyDtoDAsync(owner->blocks[0], peer->blocks[1], size, NULL));
    REPORT_STATUS(cuMemcpyDtoD(owner->blocks[1], peer->blocks[0], size + 1));
    CHECK(cuCtxSynchronize());
    report(digest_device(peer->blocks[0], size), "there");
    report(digest_device(owner->blocks[0], size), "back");
}

/* With any argument, there is no peer access. */
int main(int argc, char **argv) {
    (void)argv;
    CHECK(cuInit(0));
    open_device(0);
    open_device(1);
    allocate_blocks(0, 2);
    enter(peer);
    if (argc == 1)
        CHECK(cuCtxEnablePeerAccess(owner->context, 0));
    allocate_blocks(2, 2);
    return serve(COMMANDS({"step", step}, {"digest", digest}, {"renew_blocks", renew_blocks},
                          {"regrant", regrant}, {"copy_by_address", copy_by_address}),
                 NULL);
}
