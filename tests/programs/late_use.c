/* Loads a module and a library, and touches neither until it is told to. */
#include <dlfcn.h>

#include "harness/gpu.h"

static CUmodule module;
static CUlibrary library;

static void use_module(void) {
    report(result_of(function_of(module, "count_up"), NULL), "count");
}

static void use_library(void) {
    CUkernel kernel;
    CHECK(cuLibraryGetKernel(&kernel, library, "count_up"));
    report(result_of((CUfunction)kernel, NULL), "count");
}

static void load_plugin(void) {
    EXPECT(dlopen(beside_program(".", "libslow_starter.so"), RTLD_NOW));
}

int main(void) {
    open_gpu();
    module = load_kernels();
    library = load_library();
    return serve(COMMANDS({"use_module", use_module}, {"use_library", use_library},
                          {"load_plugin", load_plugin}),
                 NULL);
}
