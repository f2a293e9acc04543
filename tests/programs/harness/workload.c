#include "workload.h"

#include <stdio.h>

static struct buffer {
    const char *name;
    size_t size;
    CUdeviceptr address;
} buffers[] = {{"large", 4 * MIB, 0}, {"odd", 2200004, 0}, {"small", 6912, 0}};

static CUfunction mix, count_up;
static CUstream stream;
static uint32_t steps;

void workload_open(void) {
    open_gpu();
    CUmodule module = load_kernels();
    mix = function_of(module, "mix");
    count_up = function_of(module, "count_up");
    stream = new_stream();
    for (uint32_t i = 0; i < COUNT_OF(buffers); i++) {
        buffers[i].address = allocate(buffers[i].size);
        launch_over(function_of(module, "fill"), stream, buffers[i].address, buffers[i].size,
                    (i + 1) << 24);
    }
    CHECK(cuStreamSynchronize(stream));
}

static void digest(void) {
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        report(digest_device(buffers[i].address, buffers[i].size), "%s", buffers[i].name);
}

static void step(void) {
    steps++;
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        launch_over(mix, stream, buffers[i].address, buffers[i].size, steps);
    report(result_of(count_up, stream), "counter");
    digest();
}

static void poke(void) {
    CUdeviceptr word = buffers[0].address + next_number();
    CHECK(cuMemsetD32(word, ~read_word(word), 1));
    CHECK(cuCtxSynchronize());
}

static void where(void) {
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        report(buffers[i].address, "%s", buffers[i].name);
        report(buffers[i].size, "%s_size", buffers[i].name);
    }
    report((uintptr_t)count_up, "count_up");
    report((uintptr_t)stream, "stream");
}

static void save(void) {
    const struct buffer *odd = &buffers[1];
    AUTO_FREE void *copy = malloc(odd->size);
    FILE *file = fopen(next_word(), "we");
    EXPECT(copy && file);
    CHECK(cuMemcpyDtoH(copy, odd->address, odd->size));
    EXPECT(fwrite(copy, odd->size, 1, file) == 1);
    EXPECT(fclose(file) == 0);
}

const struct command workload_commands[] = {
    {"step", step}, {"digest", digest}, {"poke", poke}, {"where", where}, {"save", save}, {0},
};
