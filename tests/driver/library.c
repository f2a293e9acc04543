#include "tests/driver/module.h"
#include "tests/driver/queue.h"

static void library_finish(void *object) {
    struct library *library = object;
    while (library->modules)
        object_destroy(library->modules);
    for (size_t i = 0; i < library->program->symbols.kernel_count; i++)
        object_destroy(library->kernels[i]);
    free(library->kernels);
    program_free(library->program);
}

struct options {
    const void *names, *values;
    unsigned count;
};

static bool are_whole(struct options options) {
    return !options.count || (options.names && options.values);
}

static CUresult load(CUlibrary *ret_handle, const char *path, const void *image,
                     struct options jit_options, struct options options) {
    REQUIRE(ret_handle && are_whole(jit_options) && are_whole(options), INVALID_VALUE);
    struct program *program;
    CHECK(path ? program_from_file(path, &program) : program_from_image(image, &program));

    struct library *library = object_new(KIND_LIBRARY, sizeof *library, NULL, library_finish);
    library->program = program;
    library->kernels = allocate(program->symbols.kernel_count * sizeof *library->kernels);
    for (size_t i = 0; i < program->symbols.kernel_count; i++) {
        struct kernel *kernel = object_new(KIND_KERNEL, sizeof *kernel, NULL, NULL);
        kernel->library = library;
        kernel->index = i;
        library->kernels[i] = kernel;
    }
    return ANSWER(ret_handle, library->object.handle);
}

CUresult cuLibraryLoadData(CUlibrary *ret_handle, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
    ENTER();
    return load(ret_handle, NULL, image, (struct options){jit_options, jit_values, jit_count},
                (struct options){options, values, count});
}

CUresult cuLibraryLoadFromFile(CUlibrary *ret_handle, const char *path, CUjit_option *jit_options,
                               void **jit_values, unsigned jit_count, CUlibraryOption *options,
                               void **values, unsigned count) {
    ENTER();
    return load(ret_handle, path, NULL, (struct options){jit_options, jit_values, jit_count},
                (struct options){options, values, count});
}

CUresult cuLibraryUnload(CUlibrary handle) {
    ENTER();
    for (;;) {
        FIND(library, library, KIND_LIBRARY, handle);
        if (!library->modules) {
            object_destroy(library);
            return CUDA_SUCCESS;
        }
        const void *module_handle = library->modules->object.handle;
        mark_wait(mark_of_context(library->modules->object.context));
        struct module *module = object_find(KIND_MODULE, module_handle);
        if (module && module->library == library)
            object_destroy(module);
    }
}

static CUresult find_module(struct library *library, struct context *context,
                            struct module **ret_module) {
    LL_SEARCH_SCALAR(library->modules, *ret_module, object.context, context);
    return *ret_module ? CUDA_SUCCESS : module_new(context, library->program, library, ret_module);
}

CUresult cuLibraryGetModule(CUmodule *ret_handle, CUlibrary handle) {
    ENTER_CONTEXT(context);
    FIND(library, library, KIND_LIBRARY, handle);
    struct module *module;
    CHECK(find_module(library, context, &module));
    return ANSWER(ret_handle, module->object.handle);
}

CUresult cuLibraryGetGlobal(CUdeviceptr *ret_address, size_t *ret_size, CUlibrary handle,
                            const char *name) {
    ENTER_CONTEXT(context);
    FIND(library, library, KIND_LIBRARY, handle);
    struct module *module;
    CHECK(find_module(library, context, &module));
    return module_get_global(module, name, ret_address, ret_size);
}

CUresult cuLibraryGetKernel(CUkernel *ret_handle, CUlibrary handle, const char *name) {
    ENTER();
    FIND(library, library, KIND_LIBRARY, handle);
    REQUIRE(name, INVALID_VALUE);
    long index = program_find_kernel(library->program, name);
    REQUIRE(index >= 0, NOT_FOUND);
    return ANSWER(ret_handle, library->kernels[index]->object.handle);
}

CUresult cuLibraryGetKernelCount(unsigned *ret_count, CUlibrary handle) {
    ENTER();
    FIND(library, library, KIND_LIBRARY, handle);
    return ANSWER(ret_count, (unsigned)library->program->symbols.kernel_count);
}

CUresult cuLibraryEnumerateKernels(CUkernel *handles, unsigned count, CUlibrary handle) {
    ENTER();
    FIND(library, library, KIND_LIBRARY, handle);
    REQUIRE(handles, INVALID_VALUE);
    for (size_t i = 0; i < MIN(count, library->program->symbols.kernel_count); i++)
        handles[i] = library->kernels[i]->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetLibrary(CUlibrary *ret_handle, CUkernel handle) {
    ENTER();
    FIND(kernel, kernel, KIND_KERNEL, handle);
    return ANSWER(ret_handle, kernel->library->object.handle);
}

CUresult function_find(const void *handle, struct context *context,
                       struct function **ret_function) {
    struct function *function = object_find(KIND_FUNCTION, handle);
    if (!function) {
        FIND(kernel, kernel, KIND_KERNEL, handle);
        struct module *module;
        CHECK(find_module(kernel->library, context, &module));
        function = module->functions[kernel->index];
    }
    REQUIRE(function->object.context == context, INVALID_HANDLE);
    function->is_loaded = true;
    *ret_function = function;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *ret_handle, CUkernel handle) {
    ENTER_CONTEXT(context);
    REQUIRE(object_find(KIND_KERNEL, handle), INVALID_HANDLE);
    struct function *function;
    CHECK(function_find(handle, context, &function));
    return ANSWER(ret_handle, function->object.handle);
}
