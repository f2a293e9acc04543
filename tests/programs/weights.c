/* Holds blocks of several kinds of data, and can keep the GPU busy meanwhile. */
#include <stdatomic.h>
#include <string.h>

#include "harness/gpu.h"

#define BLOCKS_MAX 8
#define HOT_SIZE (256 * KIB)

static struct {
    CUdeviceptr address;
    size_t size;
} blocks[BLOCKS_MAX];
static size_t block_count;
static CUcontext context;
static CUmodule module;
static CUdeviceptr hot;
static pthread_t worker;
static atomic_bool is_busy;
static uint32_t rounds;

static void start(void) {
    context = open_gpu();
    module = load_kernels();
    block_count = 0;
}

/* Exponents that fall off by halves, under random signs and fractions. */
static uint16_t bf16_of(uint64_t random) {
    unsigned exponent = 121 - (unsigned)__builtin_ctzll(random >> 16 | 1 << 20);
    return (uint16_t)((random & 0x807f) | exponent << 7);
}

static void upload(CUdeviceptr address, size_t size, bool is_text) {
    AUTO_FREE uint16_t *values = malloc(size);
    uint64_t random = 0x9e3779b97f4a7c15 * (block_count + 1);
    EXPECT(values);
    for (size_t i = 0; i < size / sizeof *values; i++) {
        random ^= random << 13;
        random ^= random >> 7;
        random ^= random << 17;
        /* Text repeats phrases of all bytes, which a code for single symbols cannot shrink. */
        values[i] = !is_text          ? bf16_of(random)
                    : i % 8192 < 2048 ? (uint16_t)random
                                      : values[i - 2048];
    }
    CHECK(cuMemcpyHtoD(address, values, size));
}

/* add bf16|text|noise SIZE */
static void add(void) {
    const char *kind = next_word();
    size_t size = next_number();
    CUdeviceptr address = allocate(size);
    EXPECT(block_count < BLOCKS_MAX);
    if (strcmp(kind, "noise") == 0)
        launch_over(function_of(module, "fill"), NULL, address, size, (uint32_t)block_count << 28);
    else
        upload(address, size, strcmp(kind, "text") == 0);
    CHECK(cuCtxSynchronize());
    blocks[block_count].address = address;
    blocks[block_count++].size = size;
}

static void drop(void) {
    CHECK(cuMemFree(blocks[--block_count].address));
}

static void change(void) {
    for (size_t i = 0; i < block_count; i++)
        launch_over(function_of(module, "mix"), NULL, blocks[i].address, blocks[i].size, 7);
    CHECK(cuCtxSynchronize());
}

static void digest(void) {
    for (size_t i = 0; i < block_count; i++)
        report(digest_device(blocks[i].address, blocks[i].size), "block %zu", i);
}

/* Writes each block to a file named for its address. */
static void save(void) {
    for (size_t i = 0; i < block_count; i++) {
        char name[32];
        (void)snprintf(name, sizeof name, "0x%llx", blocks[i].address);
        AUTO_FREE void *copy = malloc(blocks[i].size);
        FILE *file = fopen(name, "we");
        EXPECT(copy && file);
        CHECK(cuMemcpyDtoH(copy, blocks[i].address, blocks[i].size));
        EXPECT(fwrite(copy, blocks[i].size, 1, file) == 1 && fclose(file) == 0);
        report(blocks[i].size, "%s", name);
    }
}

static void measure(void) {
    size_t available, total;
    CHECK(cuMemGetInfo(&available, &total));
    report(available, "free");
}

/* Takes that many bytes, and gives them back. */
static void borrow(void) {
    CHECK(cuMemFree(allocate(next_number())));
}

static void reset(void) {
    CHECK(cuDevicePrimaryCtxReset(0));
    start();
}

static void run_round(CUdeviceptr buffer, uint32_t round) {
    launch_over(function_of(module, round ? "mix" : "fill"), NULL, buffer, HOT_SIZE, round);
    CHECK(cuCtxSynchronize());
}

static void *work(void *unused) {
    CHECK(cuCtxSetCurrent(context));
    for (; is_busy; sleep_ns(NS_PER_MS / 4))
        run_round(hot, ++rounds);
    return unused;
}

static void get_busy(void) {
    run_round(hot = allocate(HOT_SIZE), rounds = 0);
    is_busy = true;
    EXPECT(pthread_create(&worker, NULL, work, NULL) == 0);
}

/* Checks the busy thread's result by doing its rounds again. */
static void rest(void) {
    is_busy = false;
    pthread_join(worker, NULL);
    CUdeviceptr again = allocate(HOT_SIZE);
    for (uint32_t round = 0; round <= rounds; round++)
        run_round(again, round);
    EXPECT(digest_device(again, HOT_SIZE) == digest_device(hot, HOT_SIZE));
}

int main(void) {
    start();
    return serve(COMMANDS({"add", add}, {"drop", drop}, {"change", change}, {"digest", digest},
                          {"save", save}, {"measure", measure}, {"borrow", borrow},
                          {"reset", reset}, {"get_busy", get_busy}, {"rest", rest}),
                 NULL);
}
