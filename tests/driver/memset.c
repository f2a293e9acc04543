#include "tests/driver/copy.h"

struct fill {
    uint64_t address, pitch, width, height;
    uint32_t pattern;
};

static CUresult run_fill(const void *payload, struct context *context) {
    const struct fill *fill = payload;
    uint32_t words[4 * KIB];
    for (size_t i = 0; i < MIN(COUNT_OF(words), fill->width); i++)
        words[i] = fill->pattern;
    const void *bytes = fill->pattern ? words : NULL;
    uint64_t step = bytes ? sizeof words : fill->width;

    for (uint64_t row = 0; row < fill->height; row++)
        for (uint64_t done = 0; done < fill->width && !context->error; done += step)
            CHECK(device_write(NULL, fill->address + row * fill->pitch + done, bytes,
                               MIN(step, fill->width - done)));
    return CUDA_SUCCESS;
}

CUresult memset_prepare(struct operation *operation) {
    const CUDA_MEMSET_NODE_PARAMS_v2 *params = &operation->params.memset;
    unsigned element_size = params->elementSize;
    REQUIRE(element_size == 1 || element_size == 2 || element_size == 4, INVALID_VALUE);
    REQUIRE(params->width && params->height && params->dst % element_size == 0 &&
                params->width < SIZE_MAX / element_size,
            INVALID_VALUE);
    struct fill fill = {params->dst, params->pitch, params->width * element_size, params->height,
                        params->value & UINT32_MAX >> (32 - 8 * element_size)};
    for (unsigned size = element_size; size < sizeof fill.pattern; size *= 2)
        fill.pattern |= fill.pattern << 8 * size;
    struct side side = {.address = fill.address, .pitch = fill.pitch};
    CHECK(side_check(&side, fill.width, fill.height, true));
    operation->places[0] = side_device(&side);
    operation->work = work_new(run_fill, &fill, sizeof fill);
    return CUDA_SUCCESS;
}

/* A memset waits only if it is synchronous and the host can see its result. */
static CUresult submit_fill(struct fill fill, unsigned element_size, CUstream handle,
                            enum timing timing) {
    FIND_STREAM(stream, handle);
    if (!fill.width || !fill.height)
        return CUDA_SUCCESS;
    CUDA_MEMSET_NODE_PARAMS params = {fill.address, fill.pitch, fill.pattern,
                                      element_size, fill.width, fill.height};
    struct operation operation = {
        .params = params_of_memset(&params, stream->object.context->object.handle)};
    const struct region *region = region_at(fill.address);
    if (timing == ASYNCHRONOUS || !region || region->backing)
        return stream_submit_operation(stream, operation.params);
    CHECK(memset_prepare(&operation));
    return stream_run(stream, operation.work);
}

CUresult cuMemsetD8_v2(CUdeviceptr to, uint8_t value, size_t count) {
    ENTER();
    return submit_fill((struct fill){to, 0, count, 1, value}, sizeof value, NULL, SYNCHRONOUS);
}

CUresult cuMemsetD8Async(CUdeviceptr to, uint8_t value, size_t count, CUstream stream) {
    ENTER();
    return submit_fill((struct fill){to, 0, count, 1, value}, sizeof value, stream, ASYNCHRONOUS);
}

CUresult cuMemsetD16_v2(CUdeviceptr to, uint16_t value, size_t count) {
    ENTER();
    return submit_fill((struct fill){to, 0, count, 1, value}, sizeof value, NULL, SYNCHRONOUS);
}

CUresult cuMemsetD16Async(CUdeviceptr to, uint16_t value, size_t count, CUstream stream) {
    ENTER();
    return submit_fill((struct fill){to, 0, count, 1, value}, sizeof value, stream, ASYNCHRONOUS);
}

CUresult cuMemsetD32_v2(CUdeviceptr to, uint32_t value, size_t count) {
    ENTER();
    return submit_fill((struct fill){to, 0, count, 1, value}, sizeof value, NULL, SYNCHRONOUS);
}

CUresult cuMemsetD32Async(CUdeviceptr to, uint32_t value, size_t count, CUstream stream) {
    ENTER();
    return submit_fill((struct fill){to, 0, count, 1, value}, sizeof value, stream, ASYNCHRONOUS);
}

CUresult cuMemsetD2D8_v2(CUdeviceptr to, size_t pitch, uint8_t value, size_t width, size_t height) {
    ENTER();
    return submit_fill((struct fill){to, pitch, width, height, value}, sizeof value, NULL,
                       SYNCHRONOUS);
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, uint8_t value, size_t width, size_t height,
                           CUstream stream) {
    ENTER();
    return submit_fill((struct fill){to, pitch, width, height, value}, sizeof value, stream,
                       ASYNCHRONOUS);
}

CUresult cuMemsetD2D16_v2(CUdeviceptr to, size_t pitch, uint16_t value, size_t width,
                          size_t height) {
    ENTER();
    return submit_fill((struct fill){to, pitch, width, height, value}, sizeof value, NULL,
                       SYNCHRONOUS);
}

CUresult cuMemsetD2D16Async(CUdeviceptr to, size_t pitch, uint16_t value, size_t width,
                            size_t height, CUstream stream) {
    ENTER();
    return submit_fill((struct fill){to, pitch, width, height, value}, sizeof value, stream,
                       ASYNCHRONOUS);
}

CUresult cuMemsetD2D32_v2(CUdeviceptr to, size_t pitch, uint32_t value, size_t width,
                          size_t height) {
    ENTER();
    return submit_fill((struct fill){to, pitch, width, height, value}, sizeof value, NULL,
                       SYNCHRONOUS);
}

CUresult cuMemsetD2D32Async(CUdeviceptr to, size_t pitch, uint32_t value, size_t width,
                            size_t height, CUstream stream) {
    ENTER();
    return submit_fill((struct fill){to, pitch, width, height, value}, sizeof value, stream,
                       ASYNCHRONOUS);
}
