/* Launches of kernels and of host functions. */
#include "tests/driver/capture.h"
#include "tests/driver/managed.h"
#include "tests/driver/module.h"

struct kernel_work {
    twin_function *twin;
    struct context *context; /* in a graph, it may not be the stream's */
    struct launch launch;
};

/* A node's own copy of a kernel's arguments. Their bytes follow the pointers. */
struct arguments {
    size_t size;
    void *pointers[]; /* to each argument, or else the list of `extra` */
};

struct host_work {
    CUhostFn function;
    void *data;
};

static CUresult run_kernel(const void *payload, struct context *context) {
    (void)context;
    const struct kernel_work *work = payload;
    return work->twin(&work->launch, work->context);
}

static void finish_kernel(void *payload) {
    (void)payload;
    managed_follow_kernels();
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

static CUresult make_kernel_work(const CUlaunchConfig *shape, const struct function *function,
                                 void **values, void **extra, struct work **ret_work) {
    CHECK(check_shape(shape, function));
    const struct kernel_code *code = function_code(function);
    if (!code->twin) {
        complain("cannot run the kernel %s, which has no twin", code->name);
        return CUDA_ERROR_NOT_SUPPORTED;
    }

    struct kernel_work work = {.twin = code->twin, .context = function->object.context};
    CHECK(gather_parameters(code, values, extra, &work.launch));
    for (size_t i = 0; i < TWIN_GLOBAL_COUNT; i++) {
        long index = program_find_global(function->module->program, twin_global_names[i]);
        work.launch.globals[i] = index < 0 ? 0 : function->module->globals[index]->start;
    }
    work.launch.blocks = shape->gridDimX;
    *ret_work = work_new(run_kernel, &work, sizeof work);
    (*ret_work)->finish = finish_kernel;
    return CUDA_SUCCESS;
}

/* Returns where the bytes go. */
static char *make_storage(struct operation *operation, size_t pointer_count, size_t size) {
    operation->storage_size = sizeof(struct arguments) + pointer_count * sizeof(void *) + size;
    struct arguments *arguments = operation->storage = allocate(operation->storage_size);
    arguments->size = size;
    return (char *)(arguments->pointers + pointer_count);
}

static void keep_values(struct operation *operation, const struct kernel_code *code) {
    size_t size = 0;
    for (size_t i = 0; i < code->parameter_count; i++)
        size = MAX(size, code->parameters[i].offset + code->parameters[i].size);
    char *bytes = make_storage(operation, code->parameter_count, size);
    struct arguments *arguments = operation->storage;
    for (size_t i = 0; i < code->parameter_count; i++)
        arguments->pointers[i] =
            memcpy(bytes + code->parameters[i].offset, operation->params.kernel.kernelParams[i],
                   code->parameters[i].size);
    operation->params.kernel.kernelParams = arguments->pointers;
}

static void keep_extra(struct operation *operation) {
    const char *buffer = NULL;
    size_t size = 0;
    read_extra(operation->params.kernel.extra, &buffer, &size);
    void *list[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, NULL, CU_LAUNCH_PARAM_BUFFER_SIZE, NULL,
                    CU_LAUNCH_PARAM_END};
    list[1] = make_storage(operation, COUNT_OF(list), size);
    struct arguments *arguments = operation->storage;
    list[3] = &arguments->size;
    if (buffer)
        memcpy(list[1], buffer, size);
    operation->params.kernel.extra = memcpy(arguments->pointers, list, sizeof list);
}

void kernel_relocate(struct operation *copy, const struct operation *original) {
    struct arguments *arguments = copy->storage;
    if (!arguments)
        return;
    size_t count = (copy->storage_size - sizeof *arguments - arguments->size) / sizeof(void *);
    for (size_t i = 0; i < count; i++) {
        uintptr_t offset = (uintptr_t)arguments->pointers[i] - (uintptr_t)original->storage;
        if (offset <= copy->storage_size)
            arguments->pointers[i] = (char *)arguments + offset;
    }
    CUDA_KERNEL_NODE_PARAMS_v3 *params = &copy->params.kernel;
    *(params->extra ? &params->extra : &params->kernelParams) = arguments->pointers;
}

/* As cuda.h says, `kern` and `ctx` count only if there is no `func`. */
static CUresult find_node_function(const CUDA_KERNEL_NODE_PARAMS_v3 *params,
                                   struct function **ret_function) {
    REQUIRE(params->func || params->kern, INVALID_VALUE);
    const struct object *function = object_find(KIND_FUNCTION, params->func);
    if (function)
        return function_find(params->func, function->context, ret_function);
    FIND_CONTEXT(context, params->func ? NULL : params->ctx);
    return function_find(params->func ? (void *)params->func : params->kern, context, ret_function);
}

CUresult kernel_prepare(struct operation *operation) {
    CUDA_KERNEL_NODE_PARAMS_v3 *params = &operation->params.kernel;
    struct function *function;
    CHECK(find_node_function(params, &function));
    CUlaunchConfig shape = {params->gridDimX,
                            params->gridDimY,
                            params->gridDimZ,
                            params->blockDimX,
                            params->blockDimY,
                            params->blockDimZ,
                            params->sharedMemBytes,
                            NULL,
                            NULL,
                            0};
    CHECK(
        make_kernel_work(&shape, function, params->kernelParams, params->extra, &operation->work));
    if (params->kernelParams)
        keep_values(operation, function_code(function));
    else if (params->extra)
        keep_extra(operation);

    const struct library *library = function->module->library;
    params->func = function->object.handle;
    params->kern = library ? library->kernels[function->index]->object.handle : NULL;
    params->ctx = function->object.context->object.handle;
    operation->needs = object_reference(&function->object);
    return CUDA_SUCCESS;
}

static CUresult launch_kernel(const CUlaunchConfig *shape, CUfunction handle, void **values,
                              void **extra) {
    FIND_STREAM(stream, shape->hStream);
    struct function *function;
    CHECK(function_find(handle, stream->object.context, &function));
    if (!stream->capture) {
        struct work *work;
        CHECK(make_kernel_work(shape, function, values, extra, &work));
        return stream_submit(stream, work);
    }
    CUDA_KERNEL_NODE_PARAMS_v1 params = {function->object.handle,
                                         shape->gridDimX,
                                         shape->gridDimY,
                                         shape->gridDimZ,
                                         shape->blockDimX,
                                         shape->blockDimY,
                                         shape->blockDimZ,
                                         shape->sharedMemBytes,
                                         values,
                                         extra};
    struct graph_node *node;
    CHECK(capture_add(stream, params_of_old_kernel(&params), &node));
    kernel_node_inherit(node, stream, shape);
    return CUDA_SUCCESS;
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

CUresult host_function_prepare(struct operation *operation) {
    struct host_work work = {operation->params.host.fn, operation->params.host.userData};
    REQUIRE(work.function, INVALID_VALUE);
    operation->work = work_new(run_host_function, &work, sizeof work);
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *data) {
    ENTER();
    FIND_STREAM(stream, handle);
    return stream_submit_operation(stream,
                                   params_of_host(&(CUDA_HOST_NODE_PARAMS){function, data}));
}
