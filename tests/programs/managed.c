/* The workload, beside a large and a small block of managed memory. */
#include "harness/pointer.h"
#include "harness/workload.h"

static const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
static const size_t sizes[] = {3 * MIB, 1000};
static CUdeviceptr blocks[COUNT_OF(sizes)];
static CUfunction mix;
static uint32_t turn;

/* Makes no CUDA call, so it works while the program is suspended. */
static void touch(void) {
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint32_t *words = (uint32_t *)blocks[i];
        report(digest_host(words, sizes[i]), "block %zu", i);
        for (size_t word = 0; word < sizes[i] / sizeof *words; word += 100)
            words[word] += ++turn;
    }
}

/* Leaves the pages on the GPU. */
static void mix_blocks(void) {
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        launch_over(mix, NULL, blocks[i], sizes[i], ++turn);
    CHECK(cuCtxSynchronize());
}

static void advise(void) {
    (void)TRIED(cuMemAdvise(blocks[0], sizes[0], CU_MEM_ADVISE_SET_PREFERRED_LOCATION, device));
    (void)TRIED(cuMemAdvise(blocks[1], sizes[1], CU_MEM_ADVISE_SET_READ_MOSTLY, device));
    (void)TRIED(cuMemPrefetchAsync(blocks[0], sizes[0], device, 0, NULL));
    CHECK(cuCtxSynchronize());
}

static void describe(void) {
    int answer;
    if (TRIED(cuMemRangeGetAttribute(&answer, sizeof answer,
                                     CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, blocks[0],
                                     sizes[0])))
        SAY(answer);
    if (TRIED(cuMemRangeGetAttribute(&answer, sizeof answer, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
                                     blocks[1], sizes[1])))
        SAY(answer);
    describe_pointer("large", blocks[0]);
}

static void release(void) {
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        CHECK(cuMemFree(blocks[i]));
}

int main(void) {
    workload_open();
    CUmodule module = load_kernels();
    mix = function_of(module, "mix");
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        CHECK(cuMemAllocManaged(&blocks[i], sizes[i], CU_MEM_ATTACH_GLOBAL));
        launch_over(function_of(module, "fill"), NULL, blocks[i], sizes[i], ++turn);
    }
    CHECK(cuCtxSynchronize());
    return serve(COMMANDS({"touch", touch}, {"mix", mix_blocks}, {"advise", advise},
                          {"describe", describe}, {"release", release}),
                 workload_commands);
}
