// The kernels that floats.h describes. Thread n serves lane n, and symbol n.
#include "common/codec/floats.h"

static_assert(FLOATS_LANES == FLOATS_SYMBOLS && sizeof(uint4) == FLOATS_ALIGNMENT);

constexpr uint32_t RAW_SIZE = FLOATS_GROUPS * sizeof(floats_group);

static __device__ uint32_t sum_of_first(const uint8_t *sizes, unsigned count) {
    uint32_t sum = 0;
    for (unsigned i = 0; i < count; i++)
        sum += sizes[i];
    return sum;
}

static __device__ void copy_wide(uint4 *to, const uint4 *from, uint32_t size) {
    for (unsigned i = threadIdx.x; i < size / sizeof(uint4); i += FLOATS_LANES)
        to[i] = from[i];
}

extern "C" __global__ void __launch_bounds__(FLOATS_LANES) gpusnap_encode_floats(floats_job *jobs) {
    // Streams are read and written a byte at a time, which only shared memory is good at.
    __shared__ uint4 streams[FLOATS_STREAMS_MAX / sizeof(uint4)];
    __shared__ uint32_t counts[FLOATS_SYMBOLS];
    __shared__ uint16_t codes[FLOATS_SYMBOLS];
    __shared__ uint8_t order[FLOATS_SYMBOLS], lengths[FLOATS_SYMBOLS], sizes[FLOATS_LANES];
    __shared__ bool is_promising;
    const unsigned n = threadIdx.x;
    const floats_job job = jobs[blockIdx.x];
    const floats_group *raw = (const floats_group *)job.raw;
    floats_head *head = (floats_head *)job.coded;
    if (job.size == RAW_SIZE)
        return copy_wide((uint4 *)head, (const uint4 *)raw, RAW_SIZE);

    counts[n] = 0;
    __syncthreads();
    for (unsigned g = n; g < FLOATS_GROUPS; g += FLOATS_LANES) {
        const floats_group group = raw[g];
        for (uint16_t value : group.values)
            atomicAdd(&counts[floats_symbol(value)], 1);
    }
    __syncthreads();
    floats_rank_symbol(counts, n, order);
    __syncthreads();
    if (n == 0)
        is_promising = floats_choose_lengths(counts, order, lengths);
    __syncthreads();
    codes[n] = floats_code(lengths, n);
    sizes[n] = floats_measure_lane(raw, n, lengths);
    __syncthreads();

    const uint32_t stream_bytes = sum_of_first(sizes, FLOATS_LANES);
    const bool fits = is_promising && stream_bytes <= FLOATS_STREAMS_MAX &&
                      floats_coded_size(stream_bytes) >= job.size;
    if (n == 0)
        jobs[blockIdx.x].size = fits ? floats_coded_size(stream_bytes) : RAW_SIZE;
    if (!fits)
        return copy_wide((uint4 *)head, (const uint4 *)raw, RAW_SIZE);
    if (n < FLOATS_SYMBOLS / 2)
        head->lengths[n] = lengths[2 * n] | lengths[2 * n + 1] << 4;
    head->stream_sizes[n] = sizes[n];
    floats_encode_lane(raw, n, codes, head->lows, (uint8_t *)streams + sum_of_first(sizes, n),
                       sizes[n]);
    const uint32_t padded_bytes = floats_coded_size(stream_bytes) - sizeof *head;
    if (stream_bytes + n < padded_bytes)
        ((uint8_t *)streams)[stream_bytes + n] = 0;
    __syncthreads();
    copy_wide((uint4 *)(head + 1), streams, padded_bytes);
}

extern "C" __global__ void __launch_bounds__(FLOATS_LANES)
    gpusnap_decode_floats(const floats_job *jobs) {
    __shared__ uint4 streams[FLOATS_STREAMS_MAX / sizeof(uint4)];
    __shared__ uint16_t table[FLOATS_TABLE_SIZE];
    __shared__ uint8_t lengths[FLOATS_SYMBOLS], sizes[FLOATS_LANES];
    const unsigned n = threadIdx.x;
    const floats_job job = jobs[blockIdx.x];
    const floats_head *head = (const floats_head *)job.coded;
    if (job.size == RAW_SIZE)
        return copy_wide((uint4 *)job.raw, (const uint4 *)head, RAW_SIZE);
    if (!floats_size_is_sound(job.size))
        return;

    const uint32_t padded_bytes = job.size - sizeof *head;
    lengths[n] = floats_length_in(head, n);
    sizes[n] = head->stream_sizes[n];
    copy_wide(streams, (const uint4 *)(head + 1), padded_bytes);
    for (unsigned i = n; i < FLOATS_TABLE_SIZE; i += FLOATS_LANES)
        table[i] = 0;
    __syncthreads();
    floats_enter_in_table(lengths, n, table);
    __syncthreads();
    floats_decode_lane(head->lows, n, table, (const uint8_t *)streams, sum_of_first(sizes, n),
                       padded_bytes, (floats_group *)job.raw);
}
