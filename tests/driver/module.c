#include "tests/driver/module.h"

#include "tests/driver/memory.h"
#include "tests/driver/queue.h"

static void module_finish(void *object) {
    struct module *module = object;
    const struct image_symbols *symbols = &module->program->symbols;
    for (size_t i = 0; i < symbols->kernel_count; i++)
        object_destroy(module->functions[i]);
    for (size_t i = 0; i < symbols->global_count && module->globals[i]; i++)
        object_destroy(module->globals[i]);
    free(module->functions);
    free(module->globals);
    if (module->library)
        LL_DELETE(module->library->modules, module);
    else
        program_free(module->program);
}

static CUresult place_globals(struct module *module) {
    const struct program *program = module->program;
    for (size_t i = 0; i < program->symbols.global_count; i++) {
        const struct initial_value *value = &program->values[i];
        uint64_t size = MAX(MAX(program->symbols.globals[i].size, value->size), 1);
        CHECK(memory_allocate(module->object.context, REGION_GLOBAL, size, &module->globals[i]));
        CHECK(device_write(NULL, module->globals[i]->start, NULL, size));
        CHECK(device_write(NULL, module->globals[i]->start, value->bytes, value->size));
    }
    for (const struct fixup *fixup = program->fixups; fixup; fixup = fixup->next) {
        uint64_t address = module->globals[fixup->target]->start + fixup->addend;
        CHECK(device_write(NULL, module->globals[fixup->global]->start + fixup->offset, &address,
                           sizeof address));
    }
    return CUDA_SUCCESS;
}

CUresult module_new(struct context *context, struct program *program, struct library *library,
                    struct module **ret_module) {
    struct module *module = object_new(KIND_MODULE, sizeof *module, context, module_finish);
    module->program = program;
    module->library = library;
    if (library)
        LL_PREPEND(library->modules, module);
    module->globals = allocate(program->symbols.global_count * sizeof *module->globals);
    module->functions = allocate(program->symbols.kernel_count * sizeof *module->functions);
    for (size_t i = 0; i < program->symbols.kernel_count; i++) {
        struct function *function = object_new(KIND_FUNCTION, sizeof *function, context, NULL);
        function->module = module;
        function->index = i;
        module->functions[i] = function;
    }

    CUresult result = program->has_code ? place_globals(module) : CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (result == CUDA_SUCCESS)
        *ret_module = module;
    else
        object_destroy(module);
    return result;
}

static CUresult load(CUmodule *ret_handle, const char *path, const void *image) {
    FIND_CONTEXT(context, NULL);
    REQUIRE(ret_handle, INVALID_VALUE);
    struct program *program;
    CHECK(path ? program_from_file(path, &program) : program_from_image(image, &program));
    struct module *module;
    CHECK(module_new(context, program, NULL, &module));
    return ANSWER(ret_handle, module->object.handle);
}

CUresult cuModuleLoad(CUmodule *ret_handle, const char *path) {
    ENTER();
    return load(ret_handle, path, NULL);
}

CUresult cuModuleLoadData(CUmodule *ret_handle, const void *image) {
    ENTER();
    return load(ret_handle, NULL, image);
}

CUresult cuModuleLoadDataEx(CUmodule *ret_handle, const void *image, unsigned option_count,
                            CUjit_option *options, void **values) {
    ENTER();
    REQUIRE(!option_count || (options && values), INVALID_VALUE);
    return load(ret_handle, NULL, image);
}

CUresult cuModuleLoadFatBinary(CUmodule *ret_handle, const void *image) {
    ENTER();
    return load(ret_handle, NULL, image);
}

CUresult cuModuleUnload(CUmodule handle) {
    ENTER_CONTEXT(context);
    if (object_find(KIND_MODULE, handle))
        mark_wait(mark_of_context(context));
    FIND(module, module, KIND_MODULE, handle);
    REQUIRE(!module->library, NOT_PERMITTED);
    object_destroy(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *ret_mode) {
    ENTER();
    return ANSWER(ret_mode, CU_MODULE_LAZY_LOADING);
}

CUresult module_get_function(CUfunction *ret_handle, CUmodule handle, const char *name) {
    FIND(module, module, KIND_MODULE, handle);
    CHECK(context_check(module->object.context));
    REQUIRE(name, INVALID_VALUE);
    long index = program_find_kernel(module->program, name);
    REQUIRE(index >= 0, NOT_FOUND);
    module->functions[index]->is_loaded = true;
    return ANSWER(ret_handle, module->functions[index]->object.handle);
}

CUresult cuModuleGetFunction(CUfunction *ret_handle, CUmodule handle, const char *name) {
    ENTER();
    return module_get_function(ret_handle, handle, name);
}

CUresult cuModuleGetFunctionCount(unsigned *ret_count, CUmodule handle) {
    ENTER();
    FIND(module, module, KIND_MODULE, handle);
    return ANSWER(ret_count, (unsigned)module->program->symbols.kernel_count);
}

CUresult cuModuleEnumerateFunctions(CUfunction *handles, unsigned count, CUmodule handle) {
    ENTER();
    FIND(module, module, KIND_MODULE, handle);
    REQUIRE(handles, INVALID_VALUE);
    for (size_t i = 0; i < MIN(count, module->program->symbols.kernel_count); i++)
        handles[i] = module->functions[i]->object.handle;
    return CUDA_SUCCESS;
}

CUresult module_get_global(const struct module *module, const char *name, CUdeviceptr *ret_address,
                           size_t *ret_size) {
    REQUIRE(name && (ret_address || ret_size), INVALID_VALUE);
    long index = program_find_global(module->program, name);
    REQUIRE(index >= 0, NOT_FOUND);
    SET_IF_ASKED(ret_address, module->globals[index]->start);
    SET_IF_ASKED(ret_size, module->globals[index]->size);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr *ret_address, size_t *ret_size, CUmodule handle,
                              const char *name) {
    ENTER_CONTEXT(context);
    FIND(module, module, KIND_MODULE, handle);
    return module_get_global(module, name, ret_address, ret_size);
}
