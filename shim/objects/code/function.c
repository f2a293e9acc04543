#include "shim/objects/code/function.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/code/module.h"
#include "shim/objects/context/context.h"
#include "shim/objects/graphs/deferred.h"

/* Logs a function of a module, or a kernel of a library, and returns the program's handle. */
static void *named(struct object *owner, void *real, const char *name) {
    if (!owner)
        return real;
    bool is_kernel = owner->record.type == RECORD_LIBRARY;
    bool by_name = name != NULL;
    if (!by_name && (is_kernel ? DRIVER_CALL(cuKernelGetName, &name, real)
                               : DRIVER_CALL(cuFuncGetName, &name, real)) < 0) {
        blocker_note(BLOCKER_UNSEEN_OBJECT, failure_text());
        return real;
    }
    struct object *object = object_intern(&(struct object){
        .record = {.type = is_kernel ? RECORD_KERNEL : RECORD_FUNCTION, .name = (char *)name},
        .real = real,
        .owner = owner,
    });
    if (object && by_name)
        object->used = true;
    return handle_or(object, real);
}

CUresult hook_cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    CUresult status = driver.cuModuleGetFunction(hfunc, to_driver(hmod), name);
    if (status == CUDA_SUCCESS)
        *hfunc = named(module_in_use(hmod, "a module loaded by a private call"), *hfunc, name);
    return status;
}

CUresult hook_cuLibraryGetKernel(CUkernel *pKernel, CUlibrary library, const char *name) {
    CUresult status = driver.cuLibraryGetKernel(pKernel, to_driver(library), name);
    if (status == CUDA_SUCCESS)
        *pKernel = named(module_in_use(library, "cuLibraryGetKernel"), *pKernel, name);
    return status;
}

CUresult hook_cuModuleEnumerateFunctions(CUfunction *functions, unsigned int numFunctions,
                                         CUmodule mod) {
    unsigned count = 0;
    CUresult status = driver.cuModuleEnumerateFunctions(functions, numFunctions, to_driver(mod));
    if (status == CUDA_SUCCESS)
        status = driver.cuModuleGetFunctionCount(&count, to_driver(mod));
    for (unsigned i = 0; i < MIN(count, numFunctions); i++)
        functions[i] = named(module_in_use(mod, "cuModuleEnumerateFunctions"), functions[i], NULL);
    return status;
}

CUresult hook_cuLibraryEnumerateKernels(CUkernel *kernels, unsigned int numKernels, CUlibrary lib) {
    unsigned count = 0;
    CUresult status = driver.cuLibraryEnumerateKernels(kernels, numKernels, to_driver(lib));
    if (status == CUDA_SUCCESS)
        status = driver.cuLibraryGetKernelCount(&count, to_driver(lib));
    for (unsigned i = 0; i < MIN(count, numKernels); i++)
        kernels[i] = named(module_in_use(lib, "cuLibraryEnumerateKernels"), kernels[i], NULL);
    return status;
}

void functions_adopt(struct object *module) {
    unsigned count = 0;
    int result = DRIVER_CALL(cuModuleGetFunctionCount, &count, module->real);
    AUTO_FREE CUfunction *functions = calloc(count + 1, sizeof *functions);
    if (result < 0 || !functions ||
        (count && hook_cuModuleEnumerateFunctions(functions, count, object_handle(module))))
        blocker_note(BLOCKER_UNSEEN_OBJECT, "functions handed out by a private call");
}

CUresult hook_cuKernelGetFunction(CUfunction *pFunc, CUkernel kernel) {
    CUresult status = driver.cuKernelGetFunction(pFunc, to_driver(kernel));
    struct object *context = status ? NULL : context_of_new_object("cuKernelGetFunction");
    struct object *source = object_find_typed(kernel, RECORD_KERNEL);
    if (context && source) {
        struct object draft = {.record.type = RECORD_KERNEL_FUNCTION,
                               .real = *pFunc,
                               .owner = context,
                               .source = source};
        *pFunc = handle_or(object_intern(&draft), *pFunc);
    }
    return status;
}

CUfunction function_to_program(CUfunction real, CUkernel real_kernel, CUcontext real_context) {
    const struct object *known = object_of_real(real);
    if (!real || (known && known->record.type != RECORD_FOREIGN))
        return to_program(real);
    struct object draft = {.record.type = RECORD_KERNEL_FUNCTION,
                           .real = real,
                           .owner = real_context ? object_of_real(real_context) : context_current(),
                           .source = object_of_real(real_kernel)};
    return draft.owner && draft.source ? handle_or(object_intern(&draft), real) : to_program(real);
}

CUresult hook_cuFuncGetModule(CUmodule *hmod, CUfunction hfunc) {
    CUresult status = driver.cuFuncGetModule(hmod, to_driver(hfunc));
    if (status != CUDA_SUCCESS)
        return status;
    struct object *function = object_find_typed(hfunc, RECORD_KERNEL_FUNCTION), *module = NULL;
    if (function)
        module = object_intern(&(struct object){.record.type = RECORD_LIBRARY_MODULE,
                                                .real = *hmod,
                                                .owner = function->owner,
                                                .source = object_origin(function)});
    *hmod = module ? object_handle(module) : to_program(*hmod);
    return status;
}

/* The driver's own string would end with the context. */
CUresult hook_cuFuncGetName(const char **name, CUfunction hfunc) {
    CUresult status = driver.cuFuncGetName(name, to_driver(hfunc));
    const struct object *function = status ? NULL : object_find(hfunc);
    if (function && function->source)
        function = function->source;
    if (function && function->record.name)
        *name = function->record.name;
    return status;
}

static CUresult attribute_set(CUresult status, void *handle, uint64_t key, int value,
                              CUdevice device) {
    struct object *owner = status ? NULL : object_find(handle);
    if (owner && owner->record.type != RECORD_FOREIGN)
        object_set(&(struct object){
            .record = {.type = RECORD_ATTRIBUTE, .setting = {key, (uint64_t)value, device}},
            .owner = owner,
        });
    return status;
}

/* Libraries set the same value again before each launch, and that is no change. */
CUresult hook_cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
    int old;
    if (execs_are_unchanged &&
        (driver.cuFuncGetAttribute(&old, attrib, to_driver(hfunc)) || old != value))
        deferred_finish_if_using(object_find(hfunc));
    CUresult status = driver.cuFuncSetAttribute(to_driver(hfunc), attrib, value);
    return attribute_set(status, hfunc, attrib, value, 0);
}

CUresult hook_cuFuncSetCacheConfig(CUfunction hfunc, CUfunc_cache config) {
    deferred_finish_if_using(object_find(hfunc));
    CUresult status = driver.cuFuncSetCacheConfig(to_driver(hfunc), config);
    return attribute_set(status, hfunc, ATTRIBUTE_CACHE_CONFIG, config, 0);
}

CUresult hook_cuFuncSetSharedMemConfig(CUfunction hfunc, CUsharedconfig config) {
    CUresult status = driver.cuFuncSetSharedMemConfig(to_driver(hfunc), config);
    return attribute_set(status, hfunc, ATTRIBUTE_SHARED_CONFIG, config, 0);
}

CUresult hook_cuKernelSetAttribute(CUfunction_attribute attrib, int val, CUkernel kernel,
                                   CUdevice dev) {
    int old;
    if (execs_are_unchanged &&
        (driver.cuKernelGetAttribute(&old, attrib, to_driver(kernel), dev) || old != val))
        deferred_finish_if_using(object_find(kernel));
    CUresult status = driver.cuKernelSetAttribute(attrib, val, to_driver(kernel), dev);
    return attribute_set(status, kernel, attrib, val, dev);
}

CUresult hook_cuKernelSetCacheConfig(CUkernel kernel, CUfunc_cache config, CUdevice dev) {
    CUresult status = driver.cuKernelSetCacheConfig(to_driver(kernel), config, dev);
    return attribute_set(status, kernel, ATTRIBUTE_CACHE_CONFIG, config, dev);
}

/* CUDA_ERROR_INVALID_VALUE past the last parameter. */
static CUresult parameter_size(const struct object *function, size_t index, size_t *ret_size) {
    size_t offset;
    return function->record.type == RECORD_KERNEL
               ? driver.cuKernelGetParamInfo(function->real, index, &offset, ret_size)
               : driver.cuFuncGetParamInfo(function->real, index, &offset, ret_size);
}

const struct parameter_sizes *function_learn_parameters(struct object *function) {
    if (!object_origin(function) || !driver.cuFuncGetParamInfo)
        return NULL;
    size_t count = 0, size;
    CUresult status;
    while ((status = parameter_size(function, count, &size)) == CUDA_SUCCESS)
        count++;
    if (status != CUDA_ERROR_INVALID_VALUE)
        return NULL;
    struct parameter_sizes *layout = allocate_apart(sizeof *layout + count * sizeof *layout->sizes);
    if (!layout)
        return NULL;
    while (layout->count < count && parameter_size(function, layout->count, &size) == CUDA_SUCCESS)
        layout->sizes[layout->count++] = (uint16_t)size;
    void *none = NULL;
    if (!atomic_compare_exchange_strong(&function->extra, &none, layout))
        free(layout);
    return function->extra;
}

void kernels_warm_up(void) {
    CUfunction function;
    FOR_EACH_OF(object, RECORD_KERNEL)
        if (object->used)
            (void)driver.cuKernelGetFunction(&function, object->real);
}

static int replay_function(struct object *function) {
    CUfunction real = NULL;
    TRY(DRIVER_CALL(cuModuleGetFunction, &real, function->owner->real, function->record.name));
    object_origin(function)->used = true;
    return object_set_real(function, real);
}

static int replay_kernel(struct object *kernel) {
    CUkernel real = NULL;
    TRY(DRIVER_CALL(cuLibraryGetKernel, &real, kernel->owner->real, kernel->record.name));
    kernel->owner->used = true;
    return object_set_real(kernel, real);
}

static int replay_kernel_function(struct object *function) {
    CUfunction real = NULL;
    TRY(DRIVER_CALL(cuKernelGetFunction, &real, function->source->real));
    return object_set_real(function, real);
}

static int replay_attribute(struct object *attribute) {
    void *real = attribute->owner->real;
    uint64_t key = attribute->record.setting.key;
    int value = (int)attribute->record.setting.value;
    CUdevice device = (CUdevice)attribute->record.setting.device;
    bool of_kernel = attribute->owner->record.type == RECORD_KERNEL;
    if (key == ATTRIBUTE_SHARED_CONFIG)
        return DRIVER_CALL(cuFuncSetSharedMemConfig, real, value);
    if (key == ATTRIBUTE_CACHE_CONFIG)
        return of_kernel ? DRIVER_CALL(cuKernelSetCacheConfig, real, value, device)
                         : DRIVER_CALL(cuFuncSetCacheConfig, real, value);
    return of_kernel ? DRIVER_CALL(cuKernelSetAttribute, key, value, real, device)
                     : DRIVER_CALL(cuFuncSetAttribute, real, key, value);
}

const struct kind function_kind = {.has_handle = true, .replay = replay_function};
const struct kind kernel_kind = {.has_handle = true, .replay = replay_kernel};
const struct kind kernel_function_kind = {.has_handle = true, .replay = replay_kernel_function};
const struct kind attribute_kind = {.replay = replay_attribute};
