// Kernels that fill, digest and read device memory.
#include "kernels.h"

// SplitMix64. It is a bijection, so no two words of a fill are alike.
static __device__ uint64_t scramble(uint64_t bits) {
    bits = (bits + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

// Calls visit(word, its number among all the words) for this thread's share.
template <typename Visit> static __device__ void for_each_word(const blocks &all, Visit visit) {
    const uint64_t step = (uint64_t)gridDim.x * blockDim.x;
    for (uint64_t i = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x; i < all.count * all.words;
         i += step)
        visit(((uint64_t *const *)all.table)[i / all.words][i % all.words], i);
}

extern "C" __global__ void fill_blocks(blocks all) {
    for_each_word(all, [](uint64_t &word, uint64_t number) { word = scramble(number); });
}

// bf16 values that are nearly normal, with a deviation of 0.02: each is a sum of four uniform ones.
extern "C" __global__ void fill_weights(blocks all) {
    for_each_word(all, [](uint64_t &word, uint64_t number) {
        uint64_t four = 0;
        for (uint64_t place = 4 * number; place < 4 * number + 4; place++) {
            uint64_t bits = scramble(place);
            float sum =
                (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
            four = four << 16 | __float_as_uint((sum - 131070) * (0.02f / 37837)) >> 16;
        }
        word = four;
    });
}

// Each word is mixed with its place, so that one which has moved shows too.
extern "C" __global__ void digest_blocks(blocks all, unsigned long long *digest) {
    uint64_t sum = 0;
    for_each_word(all, [&](uint64_t &word, uint64_t number) { sum += scramble(word + number); });
    atomicAdd(digest, sum);
}

// `count` is a multiple of a thread block's tile. The rare store keeps the loads from being
// dropped.
extern "C" __global__ void __launch_bounds__(1024, 1)
    read_all(const uint4 *__restrict__ data, uint64_t count, uint32_t *sink) {
    const uint64_t tile = (uint64_t)blockDim.x * READ_LOADS;
    uint32_t sum = 0;
    for (uint64_t at = blockIdx.x * tile + threadIdx.x; at < count; at += gridDim.x * tile) {
        uint4 loaded[READ_LOADS];
#pragma unroll
        for (int i = 0; i < READ_LOADS; i++)
            loaded[i] = __ldg(&data[at + i * blockDim.x]);
#pragma unroll
        for (int i = 0; i < READ_LOADS; i++)
            sum ^= loaded[i].x ^ loaded[i].y ^ loaded[i].z ^ loaded[i].w;
    }
    if (sum == 0x5eed5eed)
        *sink = sum;
}
