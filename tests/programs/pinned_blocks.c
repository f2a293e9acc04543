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

int main(void) {
    open_gpu();
    return serve(COMMANDS({"allocate", allocate_all}, {"mappings", mappings}, {"step", step}),
                 NULL);
}
