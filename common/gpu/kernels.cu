// The kernels that kernel_arguments.h describes, and the float codec's, so that they load as one
// module.
#include "common/codec/floats.cu"
#include "kernel_arguments.h"

// XXH3's constants, from its specification.
constexpr uint64_t PRIME32_1 = 0x9E3779B1, PRIME32_2 = 0x85EBCA77, PRIME32_3 = 0xC2B2AE3D;
constexpr uint64_t PRIME64_1 = 0x9E3779B185EBCA87, PRIME64_2 = 0xC2B2AE3D27D4EB4F,
                   PRIME64_3 = 0x165667B19E3779F9, PRIME64_4 = 0x85EBCA77C2B2AE63,
                   PRIME64_5 = 0x27D4EB2F165667C5, AVALANCHE = 0x165667919E3779F9;
static __device__ const uint64_t FIRST_ACCUMULATORS[8] = {
    PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3, PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1};
static __device__ const uint8_t SECRET[192] = {
    0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
    0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
    0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
    0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
    0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
    0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
    0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
    0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
    0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
    0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
    0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
    0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
};

// XXH3 reads 64-byte stripes into four pairs of accumulators that do not mix until the end. So four
// threads share a chunk, each with one pair and 16 bytes of every stripe, and a block of 16 stripes
// gives each of them 16 loads in flight.
constexpr uint64_t CHUNK_BYTES = 65536;
constexpr int LANES = 4, STRIPES = 16, BLOCKS = CHUNK_BYTES / (STRIPES * 64);

// Each stripe of a block has a key, and these follow them.
enum {
    LAST_STRIPE_KEY = STRIPES,
    SCRAMBLE_KEY,
    LOW_MERGE_KEY,
    HIGH_MERGE_KEY,
    KEYS
};

static __device__ int key_offset(int key) {
    switch (key) {
    case LAST_STRIPE_KEY:
        return 121;
    case SCRAMBLE_KEY:
        return 128;
    case LOW_MERGE_KEY:
        return 11;
    case HIGH_MERGE_KEY:
        return 117;
    default:
        return 8 * key;
    }
}

static __device__ uint64_t secret_word(int offset) {
    uint64_t word = 0;
    for (int i = 7; i >= 0; i--)
        word = word << 8 | SECRET[offset + i];
    return word;
}

/* In place of __ldg(), for which CUDA 13.5's headers need a newer nvcc than pip's build has. */
static __device__ ulonglong2 load_read_only(const ulonglong2 *address) {
    ulonglong2 pair;
    asm volatile("ld.global.nc.v2.u64 {%0, %1}, [%2];" : "=l"(pair.x), "=l"(pair.y) : "l"(address));
    return pair;
}

static __device__ ulonglong2 secret_pair(int offset, int lane) {
    return make_ulonglong2(secret_word(offset + 16 * lane), secret_word(offset + 16 * lane + 8));
}

static __device__ uint64_t multiply_halves(uint64_t word) {
    return (uint64_t)(uint32_t)word * (uint32_t)(word >> 32);
}

static __device__ uint64_t scramble(uint64_t accumulator, uint64_t key) {
    return (accumulator ^ accumulator >> 47 ^ key) * PRIME32_1;
}

static __device__ uint64_t merge(ulonglong2 pair, ulonglong2 key, uint64_t start) {
    uint64_t a = pair.x ^ key.x, b = pair.y ^ key.y;
    uint64_t sum = a * b ^ __umul64hi(a, b);
    unsigned lanes = 0xFu << (threadIdx.x & 28);
    sum += __shfl_xor_sync(lanes, sum, 1);
    sum += __shfl_xor_sync(lanes, sum, 2);
    sum += start;
    sum = (sum ^ sum >> 37) * AVALANCHE;
    return sum ^ sum >> 32;
}

static __device__ bool is_watched(const watched_range *ranges, uint64_t count, uint64_t word) {
    uint64_t low = 0, high = count;
    while (low < high) {
        uint64_t middle = (low + high) / 2;
        if (word > ranges[middle].end)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count && word >= ranges[low].start;
}

// Rereads this thread's share of a block in which some word looked like a watched address.
static __device__ __noinline__ void look_closely(const ulonglong2 *share,
                                                 const watched_range *ranges, uint64_t count,
                                                 uint32_t top_low, uint32_t top_span,
                                                 uint64_t *sighting) {
    for (int i = 0; i < 2 * STRIPES; i++) {
        const uint64_t *word = (const uint64_t *)&share[i / 2 * LANES] + i % 2;
        if ((uint32_t)(*word >> 32) - top_low <= top_span && is_watched(ranges, count, *word))
            *sighting = (uint64_t)word;
    }
}

// Two thread blocks to a processor leave the registers for all 16 loads. With four, which the
// compiler would aim for, it reads 2% slower.
extern "C" __global__ void __launch_bounds__(KERNEL_BLOCK_THREADS, 2) gpusnap_hash(hash_job job) {
    const int lane = threadIdx.x % LANES;
    const uint32_t top_low = job.top_low, top_span = job.top_high - top_low;

    __shared__ ulonglong2 keys[KEYS][LANES];
    if (const int key = threadIdx.x / LANES; key < KEYS)
        keys[key][lane] = secret_pair(key_offset(key), lane);
    __syncthreads();
    const ulonglong2 scramble_key = keys[SCRAMBLE_KEY][lane];

    const uint64_t step = (uint64_t)gridDim.x * blockDim.x / LANES;
    for (uint64_t chunk = ((uint64_t)blockIdx.x * blockDim.x + threadIdx.x) / LANES;
         chunk < job.count; chunk += step) {
        const ulonglong2 *share = ((const ulonglong2 *const *)job.chunks)[chunk] + lane;
        ulonglong2 pair =
            make_ulonglong2(FIRST_ACCUMULATORS[2 * lane], FIRST_ACCUMULATORS[2 * lane + 1]);

#pragma unroll 1
        for (int block = 0; block < BLOCKS; block++, share += STRIPES * LANES) {
            const bool last = block == BLOCKS - 1;
            ulonglong2 data[STRIPES];
#pragma unroll
            for (int stripe = 0; stripe < STRIPES; stripe++)
                data[stripe] = load_read_only(&share[stripe * LANES]);

            uint32_t nearest = UINT32_MAX;
#pragma unroll
            for (int stripe = 0; stripe < STRIPES; stripe++) {
                const ulonglong2 word = data[stripe];
                const ulonglong2 key = keys[stripe + (last && stripe == STRIPES - 1)][lane];
                pair.x += word.y + multiply_halves(word.x ^ key.x);
                pair.y += word.x + multiply_halves(word.y ^ key.y);
                nearest = min(nearest, min((uint32_t)(word.x >> 32) - top_low,
                                           (uint32_t)(word.y >> 32) - top_low));
            }
            if (nearest <= top_span && job.watched_count)
                look_closely(share, (const watched_range *)job.watched, job.watched_count, top_low,
                             top_span, (uint64_t *)job.sighting);
            if (!last)
                pair = make_ulonglong2(scramble(pair.x, scramble_key.x),
                                       scramble(pair.y, scramble_key.y));
        }

        const uint64_t low = merge(pair, keys[LOW_MERGE_KEY][lane], CHUNK_BYTES * PRIME64_1);
        const uint64_t high = merge(pair, keys[HIGH_MERGE_KEY][lane], ~(CHUNK_BYTES * PRIME64_2));
        if (lane == 0)
            ((ulonglong2 *)job.hashes)[chunk] = make_ulonglong2(low, high);
    }
}

template <typename Unit> static __device__ void copy_as(const copy_job &job) {
    for (uint64_t i = threadIdx.x; i < job.size / sizeof(Unit); i += blockDim.x)
        ((Unit *)job.to)[i] = job.from ? ((const Unit *)job.from)[i] : Unit{};
}

extern "C" __global__ void gpusnap_copy(const copy_job *jobs, uint64_t count) {
    for (uint64_t i = blockIdx.x; i < count; i += gridDim.x) {
        const copy_job job = jobs[i];
        if ((job.to | job.from | job.size) % sizeof(uint4) == 0)
            copy_as<uint4>(job);
        else
            copy_as<uint8_t>(job);
    }
}
