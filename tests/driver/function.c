/* What can be asked of functions and kernels, and set on them. */
#include "tests/driver/module.h"

#define ATTRIBUTE(name) CU_FUNC_ATTRIBUTE_##name

#define ENTER_FUNCTION(variable, handle)                                                           \
    ENTER();                                                                                       \
    FIND(function, variable, KIND_FUNCTION, handle)

#define ENTER_KERNEL(variable, handle)                                                             \
    ENTER();                                                                                       \
    FIND(kernel, variable, KIND_KERNEL, handle)

static int attribute_in(const struct attributes *attributes, CUfunction_attribute attribute) {
    static const int defaults[ATTRIBUTE(MAX)] = {
        [ATTRIBUTE(MAX_THREADS_PER_BLOCK)] = BLOCK_THREADS_MAX,
        [ATTRIBUTE(NUM_REGS)] = 32,
        [ATTRIBUTE(PTX_VERSION)] = CAPABILITY,
        [ATTRIBUTE(BINARY_VERSION)] = CAPABILITY,
        [ATTRIBUTE(MAX_DYNAMIC_SHARED_SIZE_BYTES)] = SHARED_BYTES_DEFAULT,
        [ATTRIBUTE(PREFERRED_SHARED_MEMORY_CARVEOUT)] = CU_SHAREDMEM_CARVEOUT_DEFAULT,
    };
    return attributes->is_set[attribute] ? attributes->values[attribute] : defaults[attribute];
}

/* What is set on a function outranks what is set on its kernel, whichever came first. */
int function_attribute(const struct function *function, CUfunction_attribute attribute) {
    const struct library *library = function->module->library;
    if (!library || function->attributes.is_set[attribute])
        return attribute_in(&function->attributes, attribute);
    CUdevice device = function->object.context->device;
    return attribute_in(&library->kernels[function->index]->attributes[device], attribute);
}

static bool accepts(CUfunction_attribute attribute, int value) {
    if (attribute == ATTRIBUTE(MAX_DYNAMIC_SHARED_SIZE_BYTES))
        return value >= 0 && value <= SHARED_BYTES_MAX;
    if (attribute == ATTRIBUTE(PREFERRED_SHARED_MEMORY_CARVEOUT))
        return value >= -1 && value <= 100;
    return attribute > ATTRIBUTE(CLUSTER_SIZE_MUST_BE_SET) && attribute < ATTRIBUTE(MAX) &&
           value >= 0;
}

static CUresult set(struct attributes *attributes, CUfunction_attribute attribute, int value) {
    REQUIRE(accepts(attribute, value), INVALID_VALUE);
    attributes->values[attribute] = value;
    attributes->is_set[attribute] = true;
    return CUDA_SUCCESS;
}

static CUresult describe_parameter(const struct kernel_code *code, size_t index, size_t *ret_offset,
                                   size_t *ret_size) {
    REQUIRE(index < code->parameter_count, INVALID_VALUE);
    SET_IF_ASKED(ret_size, code->parameters[index].size);
    return ANSWER(ret_offset, code->parameters[index].offset);
}

CUresult cuFuncGetAttribute(int *ret_value, CUfunction_attribute attribute, CUfunction handle) {
    ENTER_FUNCTION(function, handle);
    REQUIRE(attribute < ATTRIBUTE(MAX), INVALID_VALUE);
    return ANSWER(ret_value, function_attribute(function, attribute));
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    ENTER_FUNCTION(function, handle);
    return set(&function->attributes, attribute, value);
}

CUresult cuFuncSetCacheConfig(CUfunction handle, CUfunc_cache config) {
    ENTER_FUNCTION(function, handle);
    return config <= CU_FUNC_CACHE_PREFER_EQUAL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetSharedMemConfig(CUfunction handle, CUsharedconfig config) {
    ENTER_FUNCTION(function, handle);
    REQUIRE(config <= CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE, INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetName(const char **ret_name, CUfunction handle) {
    ENTER_FUNCTION(function, handle);
    return ANSWER(ret_name, function_code(function)->name);
}

CUresult cuFuncGetModule(CUmodule *ret_module, CUfunction handle) {
    ENTER_FUNCTION(function, handle);
    return ANSWER(ret_module, function->module->object.handle);
}

CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t *ret_offset, size_t *ret_size) {
    ENTER_FUNCTION(function, handle);
    return describe_parameter(function_code(function), index, ret_offset, ret_size);
}

CUresult cuFuncIsLoaded(CUfunctionLoadingState *ret_state, CUfunction handle) {
    ENTER_FUNCTION(function, handle);
    return ANSWER(ret_state, function->is_loaded ? CU_FUNCTION_LOADING_STATE_LOADED
                                                 : CU_FUNCTION_LOADING_STATE_UNLOADED);
}

CUresult cuFuncLoad(CUfunction handle) {
    ENTER_FUNCTION(function, handle);
    function->is_loaded = true;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int *ret_value, CUfunction_attribute attribute, CUkernel handle,
                              CUdevice device) {
    ENTER_KERNEL(kernel, handle);
    CHECK(device_check(device));
    REQUIRE(attribute < ATTRIBUTE(MAX), INVALID_VALUE);
    return ANSWER(ret_value, attribute_in(&kernel->attributes[device], attribute));
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel handle,
                              CUdevice device) {
    ENTER_KERNEL(kernel, handle);
    CHECK(device_check(device));
    return set(&kernel->attributes[device], attribute, value);
}

CUresult cuKernelSetCacheConfig(CUkernel handle, CUfunc_cache config, CUdevice device) {
    ENTER_KERNEL(kernel, handle);
    REQUIRE(config <= CU_FUNC_CACHE_PREFER_EQUAL, INVALID_VALUE);
    return device_check(device);
}

CUresult cuKernelGetName(const char **ret_name, CUkernel handle) {
    ENTER_KERNEL(kernel, handle);
    return ANSWER(ret_name, kernel->library->program->kernels[kernel->index].name);
}

CUresult cuKernelGetParamInfo(CUkernel handle, size_t index, size_t *ret_offset, size_t *ret_size) {
    ENTER_KERNEL(kernel, handle);
    return describe_parameter(&kernel->library->program->kernels[kernel->index], index, ret_offset,
                              ret_size);
}

static CUresult count_blocks(int *ret_count, CUfunction handle, int threads, size_t shared_size) {
    FIND_CONTEXT(context, NULL);
    struct function *function;
    CHECK(function_find(handle, context, &function));
    REQUIRE(threads > 0, INVALID_VALUE);
    if (threads > BLOCK_THREADS_MAX ||
        shared_size >
            (size_t)function_attribute(function, ATTRIBUTE(MAX_DYNAMIC_SHARED_SIZE_BYTES)))
        return ANSWER(ret_count, 0);
    int by_threads = MIN(PROCESSOR_THREADS / threads, PROCESSOR_BLOCKS);
    return ANSWER(ret_count, MIN(by_threads, (int)(SHARED_BYTES_MAX / MAX(shared_size, 1))));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *ret_count, CUfunction handle, int threads,
                                                     size_t shared_size) {
    ENTER();
    return count_blocks(ret_count, handle, threads, shared_size);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *ret_count, CUfunction handle,
                                                              int threads, size_t shared_size,
                                                              unsigned flags) {
    ENTER();
    REQUIRE(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE, INVALID_VALUE);
    return count_blocks(ret_count, handle, threads, shared_size);
}

CUresult cuOccupancyMaxPotentialBlockSize(int *ret_grid_size, int *ret_threads, CUfunction handle,
                                          CUoccupancyB2DSize shared_size_for, size_t shared_size,
                                          int thread_limit) {
    int threads = thread_limit > 0 ? MIN(thread_limit, BLOCK_THREADS_MAX) : BLOCK_THREADS_MAX;
    if (shared_size_for)
        shared_size = shared_size_for(threads);
    ENTER();
    int count;
    CHECK(count_blocks(&count, handle, threads, shared_size));
    CHECK(ANSWER(ret_grid_size, count * PROCESSOR_COUNT));
    return ANSWER(ret_threads, threads);
}
