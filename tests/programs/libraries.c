/* One library used from two contexts, which each have their own copy of its globals. */
#include "harness/gpu.h"

static CUcontext contexts[2];
static CUfunction functions[2];
static CUlibrary library;
static CUkernel count_up;

static void step(void) {
    for (int i = 0; i < 2; i++) {
        CUdeviceptr counter;
        CUkernel count_hidden;
        CHECK(cuCtxSetCurrent(contexts[i]));
        CHECK(cuLibraryGetKernel(&count_hidden, library, "count_hidden"));
        CHECK(cuLibraryGetGlobal(&counter, NULL, library, "counter"));
        report(result_of((CUfunction)count_up, NULL), "kernel %d", i);
        report(result_of(functions[i], NULL), "function %d", i);
        report(result_of((CUfunction)count_hidden, NULL), "hidden %d", i);
        report(read_word(counter), "global %d", i);
    }
}

/* Launching the kernel is all that brings this library into the context. */
static void step_unasked(void) {
    static CUkernel kernel;
    if (!kernel)
        CHECK(cuLibraryGetKernel(&kernel, load_library(), "count_hidden"));
    report(result_of((CUfunction)kernel, NULL), "hidden");
}

int main(void) {
    CHECK(cuInit(0));
    library = load_library();
    CHECK(cuLibraryGetKernel(&count_up, library, "count_up"));
    contexts[0] = open_gpu();
    CHECK(cuKernelGetFunction(&functions[0], count_up));
    result_of(functions[0], NULL);
    CHECK(cuCtxCreate(&contexts[1], NULL, 0, 0));
    CHECK(cuKernelGetFunction(&functions[1], count_up));
    return serve(COMMANDS({"step", step}, {"step_unasked", step_unasked}), NULL);
}
