#include "tests/driver/array.h"

#include "tests/driver/capacity.h"

#define LEVELS_MAX 16

struct array {
    struct object object;
    CUDA_ARRAY3D_DESCRIPTOR shape;
    size_t element_size, size;
    unsigned char *bytes;
};

struct mipmap {
    struct object object;
    CUarray levels[LEVELS_MAX];
    unsigned count;
};

static void array_finish(void *object) {
    struct array *array = object;
    capacity_return(array->object.context->device, round_up(array->size, GRANULE));
    free(array->bytes);
}

static size_t channel_size(CUarray_format format) {
    if (format == CU_AD_FORMAT_UNSIGNED_INT8 || format == CU_AD_FORMAT_SIGNED_INT8)
        return 1;
    return format == CU_AD_FORMAT_UNSIGNED_INT16 || format == CU_AD_FORMAT_SIGNED_INT16 ||
                   format == CU_AD_FORMAT_HALF
               ? 2
               : 4;
}

static CUresult array_create(CUarray *ret_handle, CUDA_ARRAY3D_DESCRIPTOR shape) {
    FIND_CONTEXT(context, NULL);
    REQUIRE(ret_handle && shape.Width &&
                MAX(shape.Width, MAX(shape.Height, shape.Depth)) <= 128 * KIB &&
                shape.NumChannels && shape.NumChannels <= 4,
            INVALID_VALUE);
    size_t element_size = channel_size(shape.Format) * shape.NumChannels;
    size_t size = shape.Width * MAX(shape.Height, 1) * MAX(shape.Depth, 1) * element_size;
    CHECK(capacity_take(context->device, round_up(size, GRANULE)));
    struct array *array = object_new(KIND_ARRAY, sizeof *array, context, array_finish);
    array->shape = shape;
    array->element_size = element_size;
    array->size = size;
    array->bytes = allocate(size);
    return ANSWER(ret_handle, array->object.handle);
}

CUresult cuArrayCreate_v2(CUarray *ret_handle, const CUDA_ARRAY_DESCRIPTOR *shape) {
    ENTER();
    REQUIRE(shape, INVALID_VALUE);
    return array_create(ret_handle,
                        (CUDA_ARRAY3D_DESCRIPTOR){shape->Width, shape->Height, 0, shape->Format,
                                                  shape->NumChannels, 0});
}

CUresult cuArray3DCreate_v2(CUarray *ret_handle, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    ENTER();
    REQUIRE(shape, INVALID_VALUE);
    return array_create(ret_handle, *shape);
}

CUresult cuArray3DGetDescriptor_v2(CUDA_ARRAY3D_DESCRIPTOR *ret_shape, CUarray handle) {
    ENTER();
    FIND(array, array, KIND_ARRAY, handle);
    return ANSWER(ret_shape, array->shape);
}

CUresult cuArrayDestroy(CUarray handle) {
    ENTER();
    FIND(array, array, KIND_ARRAY, handle);
    object_destroy(array);
    return CUDA_SUCCESS;
}

static size_t halved(size_t length, unsigned times) {
    return length ? MAX(length >> times, 1) : 0;
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *ret_handle, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned count) {
    ENTER_CONTEXT(context);
    REQUIRE(ret_handle && shape && count && count <= LEVELS_MAX, INVALID_VALUE);
    struct mipmap *mipmap = object_new(KIND_MIPMAP, sizeof *mipmap, context, NULL);
    for (CUDA_ARRAY3D_DESCRIPTOR level = *shape; mipmap->count < count; mipmap->count++) {
        level.Width = halved(shape->Width, mipmap->count);
        level.Height = halved(shape->Height, mipmap->count);
        level.Depth = halved(shape->Depth, mipmap->count);
        CHECK(array_create(&mipmap->levels[mipmap->count], level));
    }
    return ANSWER(ret_handle, mipmap->object.handle);
}

CUresult cuMipmappedArrayGetLevel(CUarray *ret_array, CUmipmappedArray handle, unsigned level) {
    ENTER();
    FIND(mipmap, mipmap, KIND_MIPMAP, handle);
    REQUIRE(level < mipmap->count, INVALID_VALUE);
    return ANSWER(ret_array, mipmap->levels[level]);
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray handle) {
    ENTER();
    FIND(mipmap, mipmap, KIND_MIPMAP, handle);
    for (unsigned i = 0; i < mipmap->count; i++)
        object_destroy(object_find(KIND_ARRAY, mipmap->levels[i]));
    object_destroy(mipmap);
    return CUDA_SUCCESS;
}

static CUresult check_fit(const struct array *array, const CUDA_MEMCPY3D *copy, size_t x, size_t y,
                          size_t z) {
    REQUIRE((x | copy->WidthInBytes) % array->element_size == 0 &&
                x + copy->WidthInBytes <= array->shape.Width * array->element_size &&
                y + copy->Height <= MAX(array->shape.Height, 1) &&
                z + copy->Depth <= MAX(array->shape.Depth, 1),
            INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult array_as_host(const CUDA_MEMCPY3D *shape, CUDA_MEMCPY3D *ret_shape) {
    *ret_shape = *shape;
    if (shape->srcMemoryType == CU_MEMORYTYPE_ARRAY) {
        FIND(array, array, KIND_ARRAY, shape->srcArray);
        CHECK(check_fit(array, shape, shape->srcXInBytes, shape->srcY, shape->srcZ));
        ret_shape->srcMemoryType = CU_MEMORYTYPE_HOST;
        ret_shape->srcHost = array->bytes;
        ret_shape->srcPitch = array->shape.Width * array->element_size;
        ret_shape->srcHeight = MAX(array->shape.Height, 1);
    }
    if (shape->dstMemoryType == CU_MEMORYTYPE_ARRAY) {
        FIND(array, array, KIND_ARRAY, shape->dstArray);
        CHECK(check_fit(array, shape, shape->dstXInBytes, shape->dstY, shape->dstZ));
        ret_shape->dstMemoryType = CU_MEMORYTYPE_HOST;
        ret_shape->dstHost = array->bytes;
        ret_shape->dstPitch = array->shape.Width * array->element_size;
        ret_shape->dstHeight = MAX(array->shape.Height, 1);
    }
    return CUDA_SUCCESS;
}
