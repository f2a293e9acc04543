/* Many tiny pinned blocks, and a large one. */
#include <stdio.h>
#include <string.h>

#include "harness/gpu.h"

#define SMALL_MAX 70000
#define LARGE_SIZE (70 * MIB)

static uint32_t *small[SMALL_MAX];
static size_t small_count;
static char *large;

static void allocate_all(void) {
    small_count = next_number();
    EXPECT(small_count <= SMALL_MAX);
    for (size_t i = 0; i < small_count; i++) {
        CHECK(cuMemAllocHost((void **)&small[i], 64));
        *small[i] = (uint32_t)i;
    }
    CHECK(cuMemAllocHost((void **)&large, LARGE_SIZE));
    memset(large, 5, LARGE_SIZE);
}

static void mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "re");
    EXPECT(maps);
    uint64_t count = 0;
    for (int character; (character = getc(maps)) != EOF;)
        count += character == '\n';
    (void)fclose(maps);
    report(count, "count");
}

static void step(void) {
    CUdeviceptr copy = allocate(LARGE_SIZE);
    CHECK(cuMemcpyHtoD(copy, large, LARGE_SIZE));
    report(digest_device(copy, LARGE_SIZE), "large");
    for (size_t i = 0; i < small_count; i++)
        EXPECT(*small[i] == i);
    CHECK(cuMemFreeHost(large));
    CHECK(cuMemFreeHost(small[0]));
    report(*small[1], "beside a freed one");
}

/* Frees every block whose number is a multiple of this one, and hands out as many again. */
static void replace(void) {
    size_t stride = next_number();
    for (size_t i = 0; i < small_count; i += stride)
        CHECK(cuMemFreeHost(small[i]));
    for (size_t i = 0; i < small_count; i += stride) {
        CHECK(cuMemHostAlloc((void **)&small[i], 64, i % 3 ? 0 : CU_MEMHOSTALLOC_WRITECOMBINED));
        *small[i] = (uint32_t)i;
    }
}

static void inspect(void) {
    CUdeviceptr copy = allocate(small_count * sizeof(uint32_t));
    uint64_t combined_count = 0;
    for (size_t i = 0; i < small_count; i++) {
        CUdeviceptr start, view;
        size_t size;
        unsigned flags;
        CHECK(cuMemGetAddressRange(&start, &size, (uintptr_t)(small[i] + 3)));
        EXPECT(start == (uintptr_t)small[i] && size == 64);
        CHECK(cuMemHostGetFlags(&flags, small[i] + 3));
        combined_count += (flags & CU_MEMHOSTALLOC_WRITECOMBINED) != 0;
        CHECK(cuMemHostGetDevicePointer(&view, small[i], 0));
        CHECK(cuMemcpy(copy + i * sizeof(uint32_t), view, sizeof(uint32_t)));
    }
    report(combined_count, "write-combined");
    report(digest_device(copy, small_count * sizeof(uint32_t)), "small");
    CHECK(cuMemFree(copy));
}

static void highest(void) {
    uintptr_t address = 0;
    for (size_t i = 0; i < small_count; i++)
        address = address > (uintptr_t)small[i] ? address : (uintptr_t)small[i];
    report(address, "address");
}

int main(void) {
    open_gpu();
    return serve(COMMANDS({"allocate", allocate_all}, {"mappings", mappings}, {"step", step},
                          {"replace", replace}, {"inspect", inspect}, {"highest", highest}),
                 NULL);
}
