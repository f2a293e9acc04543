/* Very many small allocations, with every second one freed. */
#include "harness/gpu.h"

#define BLOCKS 100000
#define BLOCK_SIZE ((size_t)128)
#define ODD_SIZE 6912
#define GRANULE (2 * MIB)

static CUdeviceptr blocks[BLOCKS], odd;

static void step(void) {
    CUdeviceptr gathered = allocate(BLOCKS / 2 * BLOCK_SIZE);
    for (size_t i = 0; i < BLOCKS / 2; i++)
        CHECK(cuMemcpyDtoDAsync(gathered + i * BLOCK_SIZE, blocks[2 * i], BLOCK_SIZE, NULL));
    report(digest_device(gathered, BLOCKS / 2 * BLOCK_SIZE), "blocks");
    report(digest_device(odd, ODD_SIZE), "odd");
    CHECK(cuMemFree(gathered));
}

/* An upper bound on the memory behind the blocks. */
static void footprint(void) {
    uint64_t granules = 1;
    for (size_t i = 1; i < BLOCKS; i++)
        granules += blocks[i] / GRANULE != blocks[i - 1] / GRANULE;
    report(granules * GRANULE, "bytes");
}

int main(void) {
    open_gpu();
    for (unsigned i = 0; i < BLOCKS; i++) {
        blocks[i] = allocate(BLOCK_SIZE);
        EXPECT(blocks[i] % 256 == 0);
        if (i % 2 == 0)
            CHECK(cuMemsetD32Async(blocks[i], i + 1, BLOCK_SIZE / sizeof(uint32_t), NULL));
    }
    odd = allocate(ODD_SIZE);
    EXPECT(odd % 256 == 0);
    CHECK(cuMemsetD8(odd, 9, ODD_SIZE));
    CHECK(cuCtxSynchronize());
    for (size_t i = 1; i < BLOCKS; i += 2)
        CHECK(cuMemFree(blocks[i]));
    return serve(COMMANDS({"step", step}, {"footprint", footprint}), NULL);
}
