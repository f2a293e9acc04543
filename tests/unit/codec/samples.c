#include "tests/unit/codec/samples.h"

#include <stdlib.h>
#include <string.h>

static uint32_t weight_bits(unsigned *state) {
    float sum = 0;
    for (int i = 0; i < 3; i++)
        sum += (float)rand_r(state) / (float)RAND_MAX - 0.5F;
    float weight = sum * 0.04F;
    uint32_t bits;
    memcpy(&bits, &weight, sizeof bits);
    return bits;
}

/* Truncates, and flushes what is too small to zero. */
static uint16_t as_fp16(uint32_t bits) {
    int exponent = (int)(bits >> 23 & 0xff) - 127 + 15;
    uint32_t sign = bits >> 31 << 15;
    return (uint16_t)(exponent > 0 ? sign | (uint32_t)exponent << 10 | (bits >> 13 & 0x3ff) : sign);
}

static uint16_t with_symbol(unsigned symbol, unsigned *state) {
    return (uint16_t)(((unsigned)rand_r(state) & 0x807f) | symbol % FLOATS_SYMBOLS << 7);
}

static uint16_t value_of(enum sample sample, unsigned seed, unsigned index, unsigned *state) {
    unsigned group = index / FLOATS_GROUP_VALUES;
    switch (sample) {
    case SAMPLE_BF16:
        return (uint16_t)(weight_bits(state) >> 16);
    case SAMPLE_FP16:
        return as_fp16(weight_bits(state));
    case SAMPLE_FP32:
        return (uint16_t)(weight_bits(state) >> index % 2 * 16);
    case SAMPLE_CONSTANT:
        return (uint16_t)(seed * 40503);
    case SAMPLE_LONG_TAIL:
        return with_symbol(index < FLOATS_SYMBOLS ? index : (unsigned)__builtin_ctz(index), state);
    case SAMPLE_ONE_LANE:
        return with_symbol(
            group % FLOATS_LANES == seed % FLOATS_LANES ? (unsigned)rand_r(state) : 0, state);
    case SAMPLE_SPREAD:
        return with_symbol((unsigned)rand_r(state) % (seed % FLOATS_SYMBOLS + 1), state);
    default:
        return (uint16_t)rand_r(state);
    }
}

void sample_make(enum sample sample, unsigned seed, struct floats_group ret_chunk[FLOATS_GROUPS]) {
    unsigned state = seed;
    for (unsigned i = 0; i < FLOATS_GROUPS * FLOATS_GROUP_VALUES; i++)
        ret_chunk[i / FLOATS_GROUP_VALUES].values[i % FLOATS_GROUP_VALUES] =
            value_of(sample, seed, i, &state);
}
