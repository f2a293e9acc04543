/* Compares the GPU's hashes with libxxhash's, and checks the other jobs of the workspace. */
#include <dlfcn.h>
#include <stdio.h>
#include <xxhash.h>

#include "common/base/util.h"
#include "common/gpu/workspace.h"

#define CHUNKS 1001 /* not a whole number of blocks */
#define CHUNK_WORDS (CHUNK_SIZE / sizeof(uint64_t))
#define WATCHED 0x7f1234567800ULL

static uint64_t words[CHUNKS][CHUNK_WORDS], addresses[CHUNKS];
static struct hash hashes[CHUNKS];
static struct workspace workspace;
static CUdeviceptr memory;

#define EXPECT(condition)                                                                          \
    TRY((condition) ? 0 : fail(OUTCOME_FAILED, "line %d: %s", __LINE__, #condition))

/* Random chunks, after those that a slip at an edge of the algorithm would get wrong. */
static void make_chunks(void) {
    memset(words[1], 0xff, CHUNK_SIZE);
    words[2][0] = 1;
    words[3][CHUNK_WORDS - 1] = 1ULL << 63;
    words[4][CHUNK_WORDS - 9] = 1;
    uint64_t seed = 0;
    for (size_t chunk = 5; chunk < CHUNKS; chunk++)
        for (size_t i = 0; i < CHUNK_WORDS; i++, seed++)
            words[chunk][i] = XXH3_64bits(&seed, sizeof seed);
    for (size_t i = 0; i < CHUNKS; i++)
        addresses[i] = memory + (CHUNKS - 1 - i) * CHUNK_SIZE;
}

static int upload(CUdeviceptr to, const void *from, size_t size) {
    TRY(DRIVER_CALL(cuMemcpyHtoD_v2, to, from, size));
    return DRIVER_CALL(cuCtxSynchronize);
}

static int check_hashes(void) {
    TRY(workspace_hash(&workspace, addresses, CHUNKS, NULL, hashes));
    for (size_t i = 0; i < CHUNKS; i++) {
        XXH128_hash_t wanted = XXH3_128bits(words[CHUNKS - 1 - i], CHUNK_SIZE);
        EXPECT(hashes[i].low == wanted.low64 && hashes[i].high == wanted.high64);
    }
    return 0;
}

static int check_sighting(size_t word_index, uint64_t value, bool is_watched) {
    const struct watched_range ranges[] = {{WATCHED - 4096, WATCHED - 4000},
                                           {WATCHED, WATCHED + 4},
                                           {WATCHED + 8 * GIB, WATCHED + 8 * GIB}};
    struct watch watch = {ranges, COUNT_OF(ranges), 0};
    CUdeviceptr place = memory + 7 * CHUNK_SIZE + word_index * sizeof value;
    TRY(upload(place, &value, sizeof value));
    TRY(workspace_hash(&workspace, addresses, CHUNKS, &watch, hashes));
    EXPECT(watch.sighting == (is_watched ? place : 0));
    return upload(place, &words[7][word_index], sizeof value);
}

static int check_copies(void) {
    const struct copy_job clears[] = {{memory + CHUNK_SIZE + 3, 0, 1001},
                                      {memory + 9 * CHUNK_SIZE + 16, 0, 2 * CHUNK_SIZE}};
    TRY(workspace_copy(&workspace, clears, COUNT_OF(clears)));
    for (size_t i = 0; i < COUNT_OF(clears); i++)
        memset((char *)words + (clears[i].to - memory), 0, clears[i].size);
    TRY(check_hashes());

    static unsigned char gathered[MIB];
    const size_t start = 5 * CHUNK_SIZE + 1, sizes[] = {1, 15, 4096, 600000, 7};
    struct copy_job jobs[COUNT_OF(sizes)];
    size_t total = 0;
    for (size_t i = 0; i < COUNT_OF(sizes); total += sizes[i++])
        jobs[i] = (struct copy_job){(uintptr_t)gathered + total, memory + start + total, sizes[i]};
    TRY(workspace_gather(&workspace, jobs, COUNT_OF(jobs)));
    EXPECT(memcmp(gathered, (char *)words + start, total) == 0);
    return 0;
}

static int check_all(void) {
    CUcontext context = NULL;
    EXPECT(driver_load(DRIVER_FROM_DISK, dlsym));
    TRY(DRIVER_CALL(cuInit, 0));
    TRY(DRIVER_CALL(cuCtxCreate_v2, &context, 0, 0));
    TRY(DRIVER_CALL(cuMemAlloc_v2, &memory, sizeof words));
    make_chunks();
    TRY(upload(memory, words, sizeof words));
    TRY(workspace_open(&workspace));

    TRY(check_hashes());
    TRY(check_sighting(0, WATCHED, true));
    TRY(check_sighting(CHUNK_WORDS - 1, WATCHED + 4, true));
    TRY(check_sighting(4321, WATCHED - 4050, true));
    TRY(check_sighting(4321, WATCHED + 8 * GIB, true));
    TRY(check_sighting(4321, WATCHED + 4 * GIB, false));
    TRY(check_sighting(4321, WATCHED - 1, false));
    TRY(check_sighting(4321, WATCHED + 5, false));
    TRY(check_copies());
    workspace_close(&workspace);
    return DRIVER_CALL(cuCtxDestroy_v2, context);
}

int main(void) {
    if (check_all() == 0)
        return 0;
    (void)fprintf(stderr, "%s\n", failure_text());
    return 1;
}
