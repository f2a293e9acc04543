/* Launches of kernels and of host functions. */
#include "tests/driver/module.h"
#include "tests/driver/stream.h"

struct kernel_work {
    twin_function *twin;
    struct launch launch;
};

struct host_work {
    CUhostFn function;
    void *data;
};

static CUresult run_kernel(const void *payload, struct context *context) {
    const struct kernel_work *work = payload;
    return work->twin(&work->launch, context);
}

static CUresult check_shape(const CUlaunchConfig *shape, const struct function *function) {
    uint64_t threads = (uint64_t)shape->blockDimX * shape->blockDimY * shape->blockDimZ;
    REQUIRE(threads && threads <= BLOCK_THREADS_MAX && shape->blockDimZ <= BLOCK_DEPTH_MAX,
            INVALID_VALUE);
    REQUIRE(shape->gridDimX - 1 < INT32_MAX && shape->gridDimY - 1 < UINT16_MAX &&
                shape->gridDimZ - 1 < UINT16_MAX,
            INVALID_VALUE);
    int most = function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    REQUIRE(shape->sharedMemBytes <= (unsigned)most, INVALID_VALUE);
    return CUDA_SUCCESS;
}

static CUresult read_extra(void **extra, const char **ret_buffer, size_t *ret_size) {
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        REQUIRE(extra[1], INVALID_VALUE);
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            *ret_buffer = extra[1];
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
            *ret_size = *(const size_t *)extra[1];
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

static CUresult gather_parameters(const struct kernel_code *code, void **values, void **extra,
                                  struct launch *launch) {
    const char *buffer = NULL;
    size_t buffer_size = 0, filled = 0;
    REQUIRE(!values || !extra, INVALID_VALUE);
    CHECK(read_extra(extra, &buffer, &buffer_size));

    for (size_t i = 0; i < code->parameter_count; i++) {
        struct parameter parameter = code->parameters[i];
        REQUIRE(values ? values[i] != NULL
                       : buffer && parameter.offset + parameter.size <= buffer_size,
                INVALID_VALUE);
        if (filled + parameter.size <= sizeof launch->parameters)
            memcpy((char *)launch->parameters + filled,
                   values ? values[i] : buffer + parameter.offset, parameter.size);
        filled += round_up(parameter.size, sizeof *launch->parameters);
    }
    return CUDA_SUCCESS;
}

static CUresult launch_kernel(const CUlaunchConfig *shape, CUfunction handle, void **values,
                              void **extra) {
    FIND_STREAM(stream, shape->hStream);
    struct function *function;
    CHECK(function_find(handle, stream->object.context, &function));
    CHECK(check_shape(shape, function));
    const struct kernel_code *code = function_code(function);
    if (!code->twin) {
        complain("cannot run the kernel %s, which has no twin", code->name);
        return CUDA_ERROR_NOT_SUPPORTED;
    }

    struct kernel_work work = {.twin = code->twin};
    CHECK(gather_parameters(code, values, extra, &work.launch));
    for (size_t i = 0; i < TWIN_GLOBAL_COUNT; i++) {
        long index = program_find_global(function->module->program, twin_global_names[i]);
        work.launch.globals[i] = index < 0 ? 0 : function->module->globals[index]->start;
    }
    return stream_submit(stream, work_new(run_kernel, &work, sizeof work));
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_size,
                        CUstream stream, void **values, void **extra) {
    ENTER();
    CUlaunchConfig shape = {grid_x,  grid_y,      grid_z, block_x, block_y,
                            block_z, shared_size, stream, NULL,    0};
    return launch_kernel(&shape, handle, values, extra);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *shape, CUfunction handle, void **values,
                          void **extra) {
    ENTER();
    REQUIRE(shape && (shape->attrs || !shape->numAttrs), INVALID_VALUE);
    return launch_kernel(shape, handle, values, extra);
}

CUresult cuOccupancyMaxActiveClusters(int *ret_count, CUfunction handle,
                                      const CUlaunchConfig *shape) {
    ENTER();
    REQUIRE(shape, INVALID_VALUE);
    FIND_STREAM(stream, shape->hStream);
    struct function *function;
    CHECK(function_find(handle, stream->object.context, &function));
    CHECK(check_shape(shape, function));
    return ANSWER(ret_count, PROCESSOR_COUNT);
}

static CUresult run_host_function(const void *payload, struct context *context) {
    (void)context;
    const struct host_work *work = payload;
    in_host_function = true;
    work->function(work->data);
    in_host_function = false;
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *data) {
    ENTER();
    FIND_STREAM(stream, handle);
    REQUIRE(function, INVALID_VALUE);
    struct host_work work = {function, data};
    return stream_submit(stream, work_new(run_host_function, &work, sizeof work));
}
