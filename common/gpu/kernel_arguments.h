/* What the host and the kernels in kernels.cu agree on. */
#pragma once

#include <stdint.h>

/* Addresses from `start` to `end`, both included: a pointer may rest just past an array. */
struct watched_range {
    uint64_t start, end;
};

/* The one parameter of gpusnap_hash. Its tables and `sighting` are at device addresses. */
struct hash_job {
    uint64_t chunks; /* uint64_t[count]: where each 64 KiB chunk starts, aligned to 16 */
    uint64_t hashes; /* struct hash[count], out */
    uint64_t count;
    uint64_t watched; /* struct watched_range[watched_count], sorted and disjoint */
    uint64_t watched_count;
    uint64_t sighting; /* uint64_t, out: if an aligned word of a chunk holds a watched address, it
                          becomes the address of one such word; otherwise it is left alone */
    uint32_t top_low, top_high; /* the top halves of the first and last watched address: comparing
                                   those is enough to pass over nearly all data */
};

/* gpusnap_copy(const struct copy_job *jobs, uint64_t count) carries out each job, of any size and
 * alignment. A job whose `from` is 0 writes zeros. */
struct copy_job {
    uint64_t to, from, size;
};

/* Both kernels work with any number of blocks of this size. */
#define KERNEL_BLOCK_THREADS 256
#define HASH_CHUNKS_PER_BLOCK (KERNEL_BLOCK_THREADS / 4)
