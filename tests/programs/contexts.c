/* A primary and two created contexts, each with its own settings, stacked differently by two
 * threads. */
#include "harness/actor.h"
#include "harness/gpu.h"

enum {
    PRIMARY,
    FIRST,
    SECOND,
    CONTEXTS
};

static struct {
    CUcontext handle;
    CUfunction count_up;
} contexts[CONTEXTS];

static struct actor other, idle;

static void furnish(int index) {
    CHECK(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 1024 + 128 * (index + 1)));
    CHECK(cuCtxSetLimit(CU_LIMIT_PRINTF_FIFO_SIZE, (index + 2) * MIB));
    CHECK(cuCtxSetCacheConfig(CU_FUNC_CACHE_PREFER_SHARED + index));
    contexts[index].count_up = function_of(load_kernels(), "count_up");
    for (int i = 0; i < index; i++)
        result_of(contexts[index].count_up, NULL);
}

static void describe_current(const char *who, int index) {
    CUcontext current;
    CUfunc_cache cache;
    unsigned flags;
    size_t stack, fifo;
    CHECK(cuCtxGetCurrent(&current));
    EXPECT(current == contexts[index].handle);
    CHECK(cuCtxGetFlags(&flags));
    CHECK(cuCtxGetLimit(&stack, CU_LIMIT_STACK_SIZE));
    CHECK(cuCtxGetLimit(&fifo, CU_LIMIT_PRINTF_FIFO_SIZE));
    CHECK(cuCtxGetCacheConfig(&cache));
    report(flags, "%s %d flags", who, index);
    report(stack, "%s %d stack", who, index);
    report(fifo, "%s %d fifo", who, index);
    report(cache, "%s %d cache", who, index);
    report(result_of(contexts[index].count_up, NULL), "%s %d counter", who, index);
}

/* Pops the thread's whole stack, which must be `top` over `bottom`, and builds it again. */
static void walk_stack(const char *who, int bottom, int top) {
    CUcontext popped;
    describe_current(who, top);
    CHECK(cuCtxPopCurrent(&popped));
    EXPECT(popped == contexts[top].handle);
    describe_current(who, bottom);
    CHECK(cuCtxPopCurrent(&popped));
    EXPECT(popped == contexts[bottom].handle);
    EXPECT(cuCtxPopCurrent(&popped) == CUDA_ERROR_INVALID_CONTEXT);
    CHECK(cuCtxPushCurrent(contexts[bottom].handle));
    CHECK(cuCtxPushCurrent(contexts[top].handle));
}

static void open_other(void) {
    CHECK(cuCtxCreate(&contexts[SECOND].handle, NULL, CU_CTX_SCHED_BLOCKING_SYNC, 0));
    furnish(SECOND);
    CHECK(cuCtxPushCurrent(contexts[PRIMARY].handle));
}

static void step_other(void) {
    walk_stack("other", SECOND, PRIMARY);
}

static void expect_no_context(void) {
    CUcontext current;
    CHECK(cuCtxGetCurrent(&current));
    EXPECT(current == NULL);
}

static void step(void) {
    unsigned flags;
    int active;
    walk_stack("main", PRIMARY, FIRST);
    actor_run(&other, step_other);
    actor_run(&idle, expect_no_context);
    CHECK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    report(flags, "primary flags");
    report(active, "primary active");
}

static void release(void) {
    unsigned flags;
    int active;
    REPORT_STATUS(cuDevicePrimaryCtxRelease(0));
    CHECK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    report(active, "active");
}

int main(void) {
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxSetFlags(0, CU_CTX_SCHED_BLOCKING_SYNC));
    open_gpu();
    contexts[PRIMARY].handle = open_gpu();
    furnish(PRIMARY);
    CHECK(cuCtxCreate(&contexts[FIRST].handle, NULL, CU_CTX_SCHED_YIELD, 0));
    furnish(FIRST);
    actor_start(&other);
    actor_start(&idle);
    actor_run(&other, open_other);
    actor_run(&idle, expect_no_context);
    return serve(COMMANDS({"step", step}, {"release", release}), NULL);
}
