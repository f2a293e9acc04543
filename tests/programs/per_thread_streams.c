/* Two threads on stream 0, in a build where that is each thread's own stream. */
#define CUDA_API_PER_THREAD_DEFAULT_STREAM

#include <stdatomic.h>

#include "harness/actor.h"
#include "harness/gpu.h"

static struct actor first, second;
static CUcontext context;
static CUfunction spin, slow_fill;
static atomic_int *flag;
static uint32_t value;
static _Thread_local CUdeviceptr word;

static void launch_here(CUfunction function, void **arguments) {
    CHECK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL));
}

static void join_context(void) {
    CHECK(cuCtxSetCurrent(context));
    word = allocate(sizeof(uint32_t));
    CHECK(cuMemsetD32Async(word, 0, 1, NULL));
}

/* Reports the last write, and leaves a slow one queued. */
static void read_then_write(void) {
    uint32_t written;
    CHECK(cuMemcpyDtoH(&written, word, sizeof written));
    value++;
    report(written, "before %u", value);
    launch_here(slow_fill, ARGUMENTS(&word, &(uint64_t){1}, &value, &(uint32_t){40}));
}

static void block_own_stream(void) {
    *flag = 0;
    launch_here(spin, ARGUMENTS(&flag));
}

static void finish_own_stream(void) {
    CHECK(cuStreamSynchronize(NULL));
}

static void unblock_own_stream(void) {
    EXPECT(cuStreamQuery(NULL) == CUDA_ERROR_NOT_READY);
    *flag = 1;
    finish_own_stream();
}

static void step(void) {
    actor_run(&first, block_own_stream);
    actor_run(&second, finish_own_stream);
    actor_run(&first, unblock_own_stream);
    actor_run(&first, read_then_write);
    actor_run(&second, read_then_write);
}

int main(void) {
    context = open_gpu();
    CUmodule module = load_kernels();
    spin = function_of(module, "spin");
    slow_fill = function_of(module, "slow_fill");
    CHECK(cuMemAllocHost((void **)&flag, sizeof *flag));
    actor_start(&first);
    actor_start(&second);
    actor_run(&first, join_context);
    actor_run(&second, join_context);
    return serve(COMMANDS({"step", step}), NULL);
}
