/* Launches that succeed only while an attribute of their function or kernel is set. */
#include "harness/gpu.h"

#define SHARED_LIMIT CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
#define CARVEOUT CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
#define SHARED_BYTES (60 * 1024)

static CUfunction function, kernel_function, untouched;
static CUkernel kernel;
static CUdeviceptr out;

static void try_launch(const char *name, CUfunction launched) {
    CHECK(cuMemsetD32(out, 0, 1));
    report(cuLaunchKernel(launched, 1, 1, 1, 1, 1, 1, SHARED_BYTES, NULL, ARGUMENTS(&out), NULL),
           "%s status", name);
    report(read_word(out), "%s result", name);
}

static void describe(const char *name, CUfunction described) {
    int limit, carveout;
    CHECK(cuFuncGetAttribute(&limit, SHARED_LIMIT, described));
    CHECK(cuFuncGetAttribute(&carveout, CARVEOUT, described));
    report(limit, "%s limit", name);
    report(carveout, "%s carveout", name);
    try_launch(name, described);
}

static void step(void) {
    int limit;
    describe("function", function);
    describe("kernel function", kernel_function);
    describe("untouched", untouched);
    CHECK(cuKernelGetAttribute(&limit, SHARED_LIMIT, kernel, 0));
    report(limit, "kernel limit");
    try_launch("kernel", (CUfunction)kernel);
}

int main(void) {
    CUkernel other;
    open_gpu();
    out = allocate(sizeof(uint32_t));
    untouched = function_of(load_kernels(), "use_shared");
    function = function_of(load_kernels(), "use_shared");
    CHECK(cuFuncSetAttribute(function, SHARED_LIMIT, 1024));
    CHECK(cuFuncSetAttribute(function, SHARED_LIMIT, SHARED_BYTES));
    CHECK(cuFuncSetAttribute(function, CARVEOUT, 75));
    CHECK(cuFuncSetCacheConfig(function, CU_FUNC_CACHE_PREFER_SHARED));
    CHECK(cuLibraryGetKernel(&kernel, load_library(), "use_shared"));
    CHECK(cuKernelSetAttribute(SHARED_LIMIT, SHARED_BYTES + 1024, kernel, 0));
    CHECK(cuLibraryGetKernel(&other, load_library(), "use_shared"));
    CHECK(cuKernelGetFunction(&kernel_function, other));
    CHECK(cuFuncSetAttribute(kernel_function, SHARED_LIMIT, SHARED_BYTES + 2048));
    return serve(COMMANDS({"step", step}), NULL);
}
