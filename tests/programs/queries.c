/* Every call that gives a handle back must give the one that the program already holds. */
#include "harness/gpu.h"

static struct handles {
    CUcontext context;
    CUstream stream;
    CUmodule module, library_module;
    CUfunction function, kernel_function;
    CUlibrary library;
    CUkernel kernel;
} held;

static CUdeviceptr buffer;

/* Asks the call for `found.field`, and reports whether that is the one held. */
#define COMPARE(field, call)                                                                       \
    do {                                                                                           \
        struct handles found = {0};                                                                \
        CHECK(call);                                                                               \
        report(found.field == held.field, "%.*s", name_length(#call), #call);                      \
    } while (0)

static void compare_contexts(void) {
    COMPARE(context, cuCtxGetCurrent(&found.context));
    COMPARE(context, cuStreamGetCtx(held.stream, &found.context));
    COMPARE(context, cuPointerGetAttribute(&found.context, CU_POINTER_ATTRIBUTE_CONTEXT, buffer));
    COMPARE(context, cuCtxPopCurrent(&found.context));
    CHECK(cuCtxPushCurrent(held.context));
}

static void compare_code(void) {
    COMPARE(function, cuModuleGetFunction(&found.function, held.module, "mix"));
    COMPARE(module, cuFuncGetModule(&found.module, held.function));
    COMPARE(kernel, cuLibraryGetKernel(&found.kernel, held.library, "mix"));
    COMPARE(library, cuKernelGetLibrary(&found.library, held.kernel));
    COMPARE(library_module, cuLibraryGetModule(&found.library_module, held.library));
    COMPARE(kernel_function, cuKernelGetFunction(&found.kernel_function, held.kernel));
}

static void compare_lists(void) {
    CUfunction functions[64];
    unsigned count, matches = 0;
    CHECK(cuModuleGetFunctionCount(&count, held.module));
    EXPECT(count <= COUNT_OF(functions));
    CHECK(cuModuleEnumerateFunctions(functions, count, held.module));
    for (unsigned i = 0; i < count; i++)
        matches += functions[i] == held.function;
    report(matches, "cuModuleEnumerateFunctions");
    report(function_of(held.library_module, "mix") == held.kernel_function, "both routes");
}

static void step(void) {
    compare_contexts();
    compare_code();
    compare_lists();
}

int main(void) {
    CHECK(cuInit(0));
    CHECK(cuCtxCreate(&held.context, NULL, 0, 0));
    held.stream = new_stream();
    held.module = load_kernels();
    held.function = function_of(held.module, "mix");
    held.library = load_library();
    CHECK(cuLibraryGetKernel(&held.kernel, held.library, "mix"));
    CHECK(cuLibraryGetModule(&held.library_module, held.library));
    CHECK(cuKernelGetFunction(&held.kernel_function, held.kernel));
    buffer = allocate(100);
    return serve(COMMANDS({"step", step}), NULL);
}
