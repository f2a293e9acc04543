#include "tests/driver/copy.h"

#include "tests/driver/array.h"

/* The real driver takes this much pageable memory without waiting for the stream. */
#define STAGING_SIZE (64 * KIB)

struct copy {
    struct side to, from;
    uint64_t width, height, depth;
    bool is_staged; /* the bytes follow this struct */
};

static CUresult copy_row(const struct copy *copy, uint64_t layer, uint64_t row) {
    uint64_t to = copy->to.address + (layer * copy->to.layer_rows + row) * copy->to.pitch;
    uint64_t from = copy->from.address + (layer * copy->from.layer_rows + row) * copy->from.pitch;
    if (copy->is_staged)
        from = (uint64_t)(copy + 1);
    if (!copy->to.is_pageable)
        return copy->from.is_pageable ? device_write(NULL, to, (void *)from, copy->width)
                                      : device_copy(NULL, to, from, copy->width);
    if (!copy->from.is_pageable)
        return device_read(NULL, from, (void *)to, copy->width);
    memmove((void *)to, (void *)from, copy->width);
    return CUDA_SUCCESS;
}

static CUresult run_copy(const void *payload, struct context *context) {
    const struct copy *copy = payload;
    for (uint64_t layer = 0; layer < copy->depth; layer++)
        for (uint64_t row = 0; row < copy->height && !context->error; row++)
            CHECK(copy_row(copy, layer, row));
    return CUDA_SUCCESS;
}

CUresult side_check(struct side *side, uint64_t width, uint64_t height, bool write) {
    uint64_t size;
    REQUIRE(height == 1 || side->pitch >= width, INVALID_VALUE);
    REQUIRE(!__builtin_mul_overflow(side->pitch, height - 1, &size) && size + width > size,
            INVALID_VALUE);
    size += width;
    side->is_pageable = side->place != ON_DEVICE && !region_at(side->address);
    REQUIRE(side->is_pageable ? host_can_read(side->address)
                              : region_covers(side->address, size, write),
            INVALID_VALUE);
    return CUDA_SUCCESS;
}

bool side_is_on_host(const struct side *side) {
    return side->is_pageable || !region_at(side->address)->backing;
}

CUdevice side_device(const struct side *side) {
    return side_is_on_host(side) ? CU_DEVICE_CPU : region_at(side->address)->device;
}

static CUresult check_layers(const struct copy *copy, struct side *side, bool write) {
    REQUIRE(copy->depth == 1 || side->layer_rows >= copy->height, INVALID_VALUE);
    return side_check(side, copy->width, (copy->depth - 1) * side->layer_rows + copy->height,
                      write);
}

static CUresult check_copy(struct copy *copy) {
    CHECK(check_layers(copy, &copy->to, true));
    return check_layers(copy, &copy->from, false);
}

static CUgraphNodeParams node_params_of(const struct copy *copy, const struct context *context) {
    bool from_host = side_is_on_host(&copy->from), to_host = side_is_on_host(&copy->to);
    CUDA_MEMCPY3D shape = {
        .srcMemoryType = from_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
        .srcHost = from_host ? (void *)copy->from.address : NULL,
        .srcDevice = from_host ? 0 : copy->from.address,
        .srcPitch = copy->from.pitch,
        .srcHeight = copy->from.layer_rows,
        .dstMemoryType = to_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
        .dstHost = to_host ? (void *)copy->to.address : NULL,
        .dstDevice = to_host ? 0 : copy->to.address,
        .dstPitch = copy->to.pitch,
        .dstHeight = copy->to.layer_rows,
        .WidthInBytes = copy->width,
        .Height = copy->height,
        .Depth = copy->depth,
    };
    return params_of_copy(&shape, context->object.handle);
}

static struct work *stage(struct copy copy) {
    copy.is_staged = true;
    AUTO_FREE struct copy *payload = allocate(sizeof copy + copy.width);
    *payload = copy;
    memcpy(payload + 1, (void *)copy.from.address, copy.width);
    return work_new(run_copy, payload, sizeof copy + copy.width);
}

/* As on the real driver, a copy within the device never waits, and one with pageable memory may. */
static CUresult submit_copy(struct copy copy, CUstream handle, enum timing timing) {
    FIND_STREAM(stream, handle);
    if (!copy.width || !copy.height || !copy.depth)
        return CUDA_SUCCESS;
    CHECK(check_copy(&copy));

    bool wait = timing == SYNCHRONOUS
                    ? side_is_on_host(&copy.to) || side_is_on_host(&copy.from)
                    : !stream->capture && (copy.to.is_pageable || copy.from.is_pageable);
    if (!wait && stream->capture)
        return capture_add(stream, node_params_of(&copy, stream->object.context), NULL);
    if (!wait)
        return stream_submit(stream, work_new(run_copy, &copy, sizeof copy));
    if (timing == ASYNCHRONOUS && !copy.to.is_pageable && copy.height * copy.depth == 1 &&
        copy.width <= STAGING_SIZE)
        return stream_submit(stream, stage(copy));
    return stream_run(stream, work_new(run_copy, &copy, sizeof copy));
}

static struct copy line(enum place to_place, uint64_t to, enum place from_place, uint64_t from,
                        size_t size) {
    return (struct copy){.to = {.address = to, .place = to_place},
                         .from = {.address = from, .place = from_place},
                         .width = size,
                         .height = 1,
                         .depth = 1};
}

/* Mapped memory crosses between devices by address alone only if one may reach the other's. */
static CUresult submit_by_address(struct copy copy, CUstream stream, enum timing timing) {
    const struct region *to = region_at(copy.to.address), *from = region_at(copy.from.address);
    bool crosses = to && from && to->kind == REGION_MAPPED && from->kind == REGION_MAPPED &&
                   to->device >= 0 && from->device >= 0 && to->device != from->device;
    REQUIRE(!crosses || to->access[from->device] || from->access[to->device], INVALID_VALUE);
    return submit_copy(copy, stream, timing);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
    ENTER();
    return submit_by_address(line(ANYWHERE, to, ANYWHERE, from, size), NULL, SYNCHRONOUS);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER();
    return submit_by_address(line(ANYWHERE, to, ANYWHERE, from, size), stream, ASYNCHRONOUS);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) {
    ENTER();
    return submit_copy(line(ON_DEVICE, to, ANYWHERE, (uint64_t)from, size), NULL, SYNCHRONOUS);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    ENTER();
    return submit_copy(line(ON_DEVICE, to, ANYWHERE, (uint64_t)from, size), stream, ASYNCHRONOUS);
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
    ENTER();
    return submit_copy(line(ANYWHERE, (uint64_t)to, ON_DEVICE, from, size), NULL, SYNCHRONOUS);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER();
    return submit_copy(line(ANYWHERE, (uint64_t)to, ON_DEVICE, from, size), stream, ASYNCHRONOUS);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size) {
    ENTER();
    return submit_by_address(line(ON_DEVICE, to, ON_DEVICE, from, size), NULL, SYNCHRONOUS);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER();
    return submit_by_address(line(ON_DEVICE, to, ON_DEVICE, from, size), stream, ASYNCHRONOUS);
}

static CUresult check_peer(CUcontext handle) {
    REQUIRE(handle, INVALID_CONTEXT);
    FIND_CONTEXT(context, handle);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                      CUcontext from_context, size_t size) {
    ENTER();
    CHECK(check_peer(to_context));
    CHECK(check_peer(from_context));
    FIND_STREAM(stream, NULL);
    CHECK(capture_forbid_use_of(stream));
    if (!size)
        return CUDA_SUCCESS;
    struct copy copy = line(ON_DEVICE, to, ON_DEVICE, from, size);
    CHECK(check_copy(&copy));

    /* It comes after the work of both contexts, and before any that follows. */
    const struct context *both[] = {object_find(KIND_CONTEXT, to_context),
                                    object_find(KIND_CONTEXT, from_context)};
    for (size_t i = 0; i < COUNT_OF(both); i++)
        queue_append(stream->queue, work_after(mark_of_context(both[i])));
    return stream_run(stream, work_new(run_copy, &copy, sizeof copy));
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
    ENTER();
    CHECK(check_peer(to_context));
    CHECK(check_peer(from_context));
    return submit_copy(line(ON_DEVICE, to, ON_DEVICE, from, size), stream, ASYNCHRONOUS);
}

static struct side side_of(CUmemorytype type, const void *host, CUdeviceptr device, size_t pitch,
                           size_t x, size_t y) {
    uint64_t start = type == CU_MEMORYTYPE_HOST ? (uint64_t)host : device;
    return (struct side){.address = start + y * pitch + x,
                         .pitch = pitch,
                         .place = type == CU_MEMORYTYPE_DEVICE ? ON_DEVICE : ANYWHERE};
}

static CUresult submit_2d(const CUDA_MEMCPY2D *shape, CUstream stream, enum timing timing) {
    REQUIRE(shape, INVALID_VALUE);
    REQUIRE(shape->dstMemoryType != CU_MEMORYTYPE_ARRAY &&
                shape->srcMemoryType != CU_MEMORYTYPE_ARRAY,
            NOT_SUPPORTED);
    struct copy copy = {.to = side_of(shape->dstMemoryType, shape->dstHost, shape->dstDevice,
                                      shape->dstPitch, shape->dstXInBytes, shape->dstY),
                        .from = side_of(shape->srcMemoryType, shape->srcHost, shape->srcDevice,
                                        shape->srcPitch, shape->srcXInBytes, shape->srcY),
                        .width = shape->WidthInBytes,
                        .height = shape->Height,
                        .depth = 1};
    return submit_copy(copy, stream, timing);
}

CUresult cuMemcpy2D_v2(const CUDA_MEMCPY2D *shape) {
    ENTER();
    return submit_2d(shape, NULL, SYNCHRONOUS);
}

CUresult cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D *shape) {
    ENTER();
    return submit_2d(shape, NULL, SYNCHRONOUS);
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *shape, CUstream stream) {
    ENTER();
    return submit_2d(shape, stream, ASYNCHRONOUS);
}

static bool is_linear(CUmemorytype type) {
    return type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE ||
           type == CU_MEMORYTYPE_UNIFIED;
}

static CUresult read_3d(const CUDA_MEMCPY3D *shape, struct copy *ret_copy) {
    REQUIRE(shape, INVALID_VALUE);
    REQUIRE(shape->dstMemoryType != CU_MEMORYTYPE_ARRAY &&
                shape->srcMemoryType != CU_MEMORYTYPE_ARRAY,
            NOT_SUPPORTED);
    REQUIRE(is_linear(shape->dstMemoryType) && is_linear(shape->srcMemoryType), INVALID_VALUE);
    *ret_copy = (struct copy){
        .to = side_of(shape->dstMemoryType, shape->dstHost, shape->dstDevice, shape->dstPitch,
                      shape->dstXInBytes, shape->dstZ * shape->dstHeight + shape->dstY),
        .from = side_of(shape->srcMemoryType, shape->srcHost, shape->srcDevice, shape->srcPitch,
                        shape->srcXInBytes, shape->srcZ * shape->srcHeight + shape->srcY),
        .width = shape->WidthInBytes,
        .height = shape->Height,
        .depth = shape->Depth};
    ret_copy->to.layer_rows = shape->dstHeight;
    ret_copy->from.layer_rows = shape->srcHeight;
    return CUDA_SUCCESS;
}

CUresult cuMemcpy3D_v2(const CUDA_MEMCPY3D *shape) {
    ENTER();
    struct copy copy;
    CUDA_MEMCPY3D linear;
    REQUIRE(shape, INVALID_VALUE);
    CHECK(array_as_host(shape, &linear));
    CHECK(read_3d(&linear, &copy));
    return submit_copy(copy, NULL, SYNCHRONOUS);
}

CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D *shape, CUstream stream) {
    ENTER();
    struct copy copy;
    CHECK(read_3d(shape, &copy));
    return submit_copy(copy, stream, ASYNCHRONOUS);
}

CUresult copy_prepare(struct operation *operation) {
    struct copy copy;
    CHECK(read_3d(&operation->params.memcpy.copyParams, &copy));
    REQUIRE(copy.width && copy.height && copy.depth && !operation->params.memcpy.flags,
            INVALID_VALUE);
    CHECK(check_copy(&copy));
    operation->places[0] = side_device(&copy.to);
    operation->places[1] = side_device(&copy.from);
    operation->work = work_new(run_copy, &copy, sizeof copy);
    return CUDA_SUCCESS;
}
