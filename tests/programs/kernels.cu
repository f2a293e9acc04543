/* The test kernels. Each gives the same result with any launch shape, and has a host twin in
 * tests/driver/twins.c. */
#include "kernels.h"

#define KERNEL extern "C" __global__ void

#define FOR_EACH_WORD(i, count) for (uint64_t i = thread_rank(); i < (count); i += thread_count())

__device__ uint32_t counter;
static __device__ uint32_t hidden_counter;
__device__ uint32_t *counter_pointer = &counter;
__constant__ uint32_t constant_value = 7;

static __device__ uint64_t block_threads() {
    return (uint64_t)blockDim.x * blockDim.y * blockDim.z;
}

static __device__ uint64_t thread_count() {
    return block_threads() * gridDim.x * gridDim.y * gridDim.z;
}

static __device__ uint64_t thread_rank() {
    uint64_t block = ((uint64_t)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    uint64_t thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    return block * block_threads() + thread;
}

static __device__ uint64_t now_ms() {
    uint64_t ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns / 1000000;
}

KERNEL nop() {
}

KERNEL fill(uint32_t *data, uint64_t count, uint32_t seed) {
    FOR_EACH_WORD(i, count) {
        data[i] = filled_word(i, seed);
    }
}

KERNEL mix(uint32_t *data, uint64_t count, uint32_t seed) {
    FOR_EACH_WORD(i, count) {
        data[i] = mixed_word(data[i], i, seed);
    }
}

KERNEL slow_fill(uint32_t *data, uint64_t count, uint32_t value, uint32_t ms) {
    for (uint64_t start = now_ms(); now_ms() - start < ms;)
        __nanosleep(1000);
    FOR_EACH_WORD(i, count) {
        data[i] = value;
    }
}

KERNEL spin(volatile int *flag) {
    if (thread_rank() == 0)
        for (uint64_t start = now_ms(); !*flag && now_ms() - start < SPIN_LIMIT_MS;)
            __nanosleep(1000);
}

KERNEL count_up(uint32_t *out) {
    if (thread_rank() == 0)
        *out = atomicAdd(&counter, 1) + 1;
}

KERNEL count_hidden(uint32_t *out) {
    if (thread_rank() == 0)
        *out = atomicAdd(&hidden_counter, 1) + 1;
}

KERNEL count_through_pointer(uint32_t *out) {
    if (thread_rank() == 0)
        *out = atomicAdd(counter_pointer, 1) + 1;
}

KERNEL leak_address(uint64_t *out) {
    if (thread_rank() == 0)
        *out = (uint64_t)&counter;
}

KERNEL add_to(uint32_t *target, uint32_t amount) {
    if (thread_rank() == 0)
        atomicAdd(target, amount);
}

KERNEL add_through(uint32_t **slot, uint32_t amount) {
    if (thread_rank() == 0)
        atomicAdd(*slot, amount);
}

KERNEL read_constant(uint32_t *out) {
    if (thread_rank() == 0)
        *out = constant_value;
}

/* A launch with more than 48 KiB of dynamic shared memory fails unless an attribute allows it. */
KERNEL use_shared(uint32_t *out) {
    if (thread_rank() == 0)
        *out = 1;
}
