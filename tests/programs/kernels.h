/* The words that the test kernels write, for the device and for hosts that check or imitate it. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define HOST_AND_DEVICE __host__ __device__
#else
#define HOST_AND_DEVICE
#endif

#define SPIN_LIMIT_MS 60000

/* Word `index` after fill(). No two chunks come out alike. */
static inline HOST_AND_DEVICE uint32_t filled_word(uint64_t index, uint32_t seed) {
    uint64_t bits = (index + 1 + ((uint64_t)seed << 36)) * 0x9e3779b97f4a7c15ULL + seed;
    bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93ULL;
    return (uint32_t)(bits >> 32);
}

/* Word `index` after mix(), if it was `old`. */
static inline HOST_AND_DEVICE uint32_t mixed_word(uint32_t old, uint64_t index, uint32_t seed) {
    return old * 1664525U + filled_word(index, seed);
}
