/* A large array whose rows do not divide any power of two, a layered one, and a mipmapped one. */
#include "harness/gpu.h"

#define LEVELS 3

static const CUDA_ARRAY3D_DESCRIPTOR shapes[] = {
    {1001, 300, 5, CU_AD_FORMAT_FLOAT, 4, 0},
    {77, 0, 3, CU_AD_FORMAT_UNSIGNED_INT8, 2, CUDA_ARRAY3D_LAYERED},
};
static CUarray arrays[COUNT_OF(shapes) + LEVELS];
static CUmipmappedArray mipmap;
static unsigned turn;

static void transfer(size_t index, bool writes) {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    CHECK(cuArray3DGetDescriptor(&shape, arrays[index]));
    size_t width = shape.Width * shape.NumChannels * (shape.Format == CU_AD_FORMAT_FLOAT ? 4 : 1);
    size_t height = MAX(shape.Height, 1), depth = MAX(shape.Depth, 1),
           size = width * height * depth;
    AUTO_FREE unsigned char *bytes = malloc(size);
    EXPECT(bytes);
    for (size_t i = 0; writes && i < size; i++)
        bytes[i] = (unsigned char)(i % 251 + i / 65521 + index + turn);
    CUDA_MEMCPY3D copy = {.srcMemoryType = writes ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_ARRAY,
                          .dstMemoryType = writes ? CU_MEMORYTYPE_ARRAY : CU_MEMORYTYPE_HOST,
                          .srcHost = bytes,
                          .srcArray = arrays[index],
                          .srcPitch = width,
                          .srcHeight = height,
                          .dstHost = bytes,
                          .dstArray = arrays[index],
                          .dstPitch = width,
                          .dstHeight = height,
                          .WidthInBytes = width,
                          .Height = height,
                          .Depth = depth};
    CHECK(cuMemcpy3D(&copy));
    report(digest_host(bytes, size), "array %zu", index);
}

static void digest(void) {
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        transfer(i, false);
}

static void step(void) {
    turn++;
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        transfer(i, true);
}

static void destroy_mipmap(void) {
    CHECK(cuMipmappedArrayDestroy(mipmap));
}

static void add_compressed(void) {
    CUarray array;
    CHECK(cuArray3DCreate(&array,
                          &(CUDA_ARRAY3D_DESCRIPTOR){64, 64, 0, CU_AD_FORMAT_BC1_UNORM, 4, 0}));
}

int main(void) {
    open_gpu();
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        CHECK(cuArray3DCreate(&arrays[i], &shapes[i]));
    CHECK(cuMipmappedArrayCreate(
        &mipmap, &(CUDA_ARRAY3D_DESCRIPTOR){50, 20, 0, CU_AD_FORMAT_FLOAT, 1, 0}, LEVELS));
    for (unsigned level = 0; level < LEVELS; level++)
        CHECK(cuMipmappedArrayGetLevel(&arrays[COUNT_OF(shapes) + level], mipmap, level));
    return serve(COMMANDS({"step", step}, {"digest", digest}, {"destroy_mipmap", destroy_mipmap},
                          {"add_compressed", add_compressed}),
                 NULL);
}
