#include "benchmarks/device.h"

#include <errno.h>

#include "common/base/util.h"
#include "measuring_image.h"

#define TABLE_PIECE 1024 /* so that the program's own host memory does not grow with its blocks */
#define THREADS 256
#define BLOCKS_PER_PROCESSOR 8

__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        "measuring_image: .incbin \"" MEASURING_IMAGE "\"\n"
        ".popsection");
__attribute__((visibility("hidden"))) extern const unsigned char measuring_image[];

static CUmodule module;
static CUdeviceptr digest_word;

void device_open(void) {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoadData(&module, measuring_image));
    CHECK(cuMemAlloc(&digest_word, sizeof(uint64_t)));
}

unsigned device_processors(void) {
    int count;
    CHECK(cuDeviceGetAttribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
    return (unsigned)count;
}

void device_launch(const char *name, unsigned grid, unsigned threads, void **parameters) {
    CUfunction function;
    CHECK(cuModuleGetFunction(&function, module, name));
    CHECK(cuLaunchKernel(function, grid, 1, 1, threads, 1, 1, 0, NULL, parameters, NULL));
}

static void run_over_blocks(const char *name, void **parameters) {
    device_launch(name, device_processors() * BLOCKS_PER_PROCESSOR, THREADS, parameters);
    CHECK(cuCtxSynchronize());
}

struct blocks blocks_create(uint64_t count, uint64_t size) {
    CUdeviceptr table, piece[TABLE_PIECE];
    CHECK(cuMemAlloc(&table, count * sizeof *piece));
    for (uint64_t first = 0; first < count; first += TABLE_PIECE) {
        uint64_t in_piece = MIN(count - first, TABLE_PIECE);
        for (uint64_t i = 0; i < in_piece; i++)
            CHECK(cuMemAlloc(&piece[i], size));
        CHECK(cuMemcpyHtoD(table + first * sizeof *piece, piece, in_piece * sizeof *piece));
    }
    struct blocks blocks = {table, count, size / sizeof(uint64_t)};
    run_over_blocks("fill_blocks", (void *[]){&blocks});
    return blocks;
}

void blocks_fill_with_weights(struct blocks blocks) {
    run_over_blocks("fill_weights", (void *[]){&blocks});
}

uint64_t blocks_digest(struct blocks blocks) {
    uint64_t digest;
    CHECK(cuMemsetD8(digest_word, 0, sizeof digest));
    run_over_blocks("digest_blocks", (void *[]){&blocks, &digest_word});
    CHECK(cuMemcpyDtoH(&digest, digest_word, sizeof digest));
    return digest;
}

uint64_t positive_number(const char *text) {
    char *end;
    errno = 0;
    long long number = strtoll(text, &end, 10);
    if (errno || *end || number <= 0)
        errx(2, "\"%s\" is not a number above zero", text);
    return (uint64_t)number;
}
