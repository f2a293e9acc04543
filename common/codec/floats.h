/* A lossless codec for whole chunks of bf16 or fp16 values. It takes any bytes. */
#pragma once

#include <stddef.h>

#include "common/codec/floats_format.h"

/* Writes at most FLOATS_CODED_MAX bytes, and returns how many: 0 if the chunk is best left raw. */
size_t floats_encode(const void *raw, void *ret_coded);

/* Returns false for a size that no coded chunk has. Other damage gives wrong bytes, which the
 * chunk's hash will show. */
bool floats_decode(const void *coded, size_t size, void *ret_raw);

/* The same on the GPU, in floats.cu. gpusnap_encode_floats(struct floats_job *jobs) and
 * gpusnap_decode_floats() take a block of FLOATS_LANES threads for each job. They touch coded bytes
 * once, and in wide runs, so those may lie in pinned host memory. A chunk that is best left raw is
 * copied as it is, and its size says so. */
struct floats_job {
    uint64_t raw, coded;
    /* Of the coded chunk: what encoding gives, and decoding takes. Encoding first reads it, and
     * leaves raw a chunk that would come out smaller than that. */
    uint64_t size;
};
