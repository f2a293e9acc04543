/* Seeded chunks for the codec's tests, on the CPU and on the GPU. */
#pragma once

#include "common/codec/floats.h"

enum sample {
    SAMPLE_BF16,      /* weights: a bell curve with a deviation of 0.02 */
    SAMPLE_FP16,      /* the same */
    SAMPLE_FP32,      /* the same, with every symbol in its low halves */
    SAMPLE_CONSTANT,  /* one symbol */
    SAMPLE_LONG_TAIL, /* every symbol, nearly all of them once: NaNs and subnormals too */
    SAMPLE_ONE_LANE,  /* a lane of the longest codes among lanes of the shortest */
    SAMPLE_SPREAD,    /* as many symbols as the seed says, so on both sides of the size limit */
    SAMPLE_NOISE,
    SAMPLE_COUNT,
};

void sample_make(enum sample sample, unsigned seed, struct floats_group ret_chunk[FLOATS_GROUPS]);
