/* Pinned and registered memory that both the host and kernels write. */
#include <string.h>
#include <sys/mman.h>

#include "harness/gpu.h"

#define SIZE (300 * KIB)

enum {
    ALLOCATED,
    MAPPED,
    COMBINED,
    REGISTERED,
    KINDS
};

static void *blocks[KINDS];
static CUdeviceptr device_views[KINDS];
static CUfunction mix;

static void touch(void) {
    for (int i = 0; i < KINDS; i++)
        ((unsigned char *)blocks[i])[SIZE - 1]++;
}

static void digest(void) {
    for (int i = 0; i < KINDS; i++)
        report(digest_host(blocks[i], SIZE), "digest %d", i);
}

static void step(void) {
    for (int i = 0; i < KINDS; i++) {
        unsigned flags, type;
        CUdeviceptr view;
        CHECK(cuMemHostGetFlags(&flags, blocks[i]));
        CHECK(cuMemHostGetDevicePointer(&view, blocks[i], 0));
        CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, view));
        EXPECT(view == device_views[i]);
        report(flags, "flags %d", i);
        report(type, "type %d", i);
        launch_over(mix, NULL, view, SIZE, i + 1);
    }
    CHECK(cuCtxSynchronize());
    digest();
}

static void release(void) {
    REPORT_STATUS(cuMemFreeHost(blocks[REGISTERED]));
    REPORT_STATUS(cuMemHostUnregister(blocks[MAPPED]));
    for (int i = 0; i < REGISTERED; i++)
        CHECK(cuMemFreeHost(blocks[i]));
    CHECK(cuMemHostUnregister(blocks[REGISTERED]));
}

int main(void) {
    open_gpu();
    mix = function_of(load_kernels(), "mix");
    CHECK(cuMemAllocHost(&blocks[ALLOCATED], SIZE));
    CHECK(cuMemHostAlloc(&blocks[MAPPED], SIZE,
                         CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE));
    CHECK(cuMemHostAlloc(&blocks[COMBINED], SIZE, CU_MEMHOSTALLOC_WRITECOMBINED));
    blocks[REGISTERED] =
        mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(cuMemHostRegister(blocks[REGISTERED], SIZE, CU_MEMHOSTREGISTER_DEVICEMAP));
    for (int i = 0; i < KINDS; i++) {
        memset(blocks[i], i + 1, SIZE);
        CHECK(cuMemHostGetDevicePointer(&device_views[i], blocks[i], 0));
    }
    return serve(
        COMMANDS({"step", step}, {"touch", touch}, {"digest", digest}, {"release", release}), NULL);
}
