/* The steps of the float codec, which the CPU and the GPU both compile, so that they agree.
 *
 * Rotated left by one bit, a bf16 or fp16 value has its exponent in its high byte, which takes few
 * values, and noise in its low byte. Low bytes are kept as they are. High bytes get a Huffman code,
 * in a stream for each lane, so that a GPU thread can take each. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define FLOATS_STEP static __device__ __forceinline__
#define FLOATS_LEADING_ZEROS __clz
#else
#define FLOATS_STEP static inline
#define FLOATS_LEADING_ZEROS __builtin_clz
#endif

#define FLOATS_LANES 256
#define FLOATS_SYMBOLS 256
#define FLOATS_GROUP_VALUES 8
#define FLOATS_GROUPS 4096 /* in a chunk; they are dealt to the lanes in turn */
#define FLOATS_CODE_BITS 11
#define FLOATS_TABLE_SIZE (1U << FLOATS_CODE_BITS)

/* Raw and coded chunks are aligned to this, and a coded one is padded with zeros to a multiple. */
#define FLOATS_ALIGNMENT 16
#define FLOATS_CODED_MAX 61440 /* a chunk that would take more is not worth coding */

struct __attribute__((aligned(FLOATS_ALIGNMENT))) floats_group {
    uint16_t values[FLOATS_GROUP_VALUES];
};

struct __attribute__((aligned(FLOATS_GROUP_VALUES))) floats_lows {
    uint8_t bytes[FLOATS_GROUP_VALUES];
};

/* The start of a coded chunk. The lanes' streams follow in order, each a whole number of bytes. */
struct __attribute__((aligned(FLOATS_ALIGNMENT))) floats_head {
    uint8_t lengths[FLOATS_SYMBOLS / 2]; /* of the codes, low nibble first; 0 for no code */
    uint8_t stream_sizes[FLOATS_LANES];
    struct floats_lows lows[FLOATS_GROUPS];
};

#define FLOATS_STREAMS_MAX (FLOATS_CODED_MAX - (uint32_t)sizeof(struct floats_head))

/* An entry of either table: a symbol's code, or the symbol that some bits start with. */
FLOATS_STEP uint16_t floats_entry(unsigned value, unsigned length) {
    return (uint16_t)(value << 4 | length);
}

FLOATS_STEP unsigned floats_symbol(uint16_t value) {
    return value >> 7 & 0xff;
}

FLOATS_STEP uint32_t floats_coded_size(uint32_t stream_bytes) {
    uint32_t size = (uint32_t)sizeof(struct floats_head) + stream_bytes;
    return (size + FLOATS_ALIGNMENT - 1) / FLOATS_ALIGNMENT * FLOATS_ALIGNMENT;
}

FLOATS_STEP bool floats_size_is_sound(uint64_t size) {
    return size >= sizeof(struct floats_head) && size <= FLOATS_CODED_MAX &&
           size % FLOATS_ALIGNMENT == 0;
}

FLOATS_STEP uint8_t floats_length_in(const struct floats_head *head, unsigned symbol) {
    unsigned length = head->lengths[symbol / 2] >> symbol % 2 * 4 & 0xf;
    return (uint8_t)(length <= FLOATS_CODE_BITS ? length : 0);
}

FLOATS_STEP uint32_t floats_mantissa(uint32_t count) {
    return count ? count << FLOATS_LEADING_ZEROS(count) : 0;
}

/* Puts a symbol that occurs in its place in `order`: by the counts' mantissas, largest first. */
FLOATS_STEP void floats_rank_symbol(const uint32_t *counts, unsigned symbol, uint8_t *order) {
    uint32_t own = floats_mantissa(counts[symbol]), place = 0;
    if (own == 0)
        return;
    for (unsigned other = 0; other < FLOATS_SYMBOLS; other++)
        place += floats_mantissa(counts[other]) + (other < symbol) > own;
    order[place] = (uint8_t)symbol;
}

/* Gives each symbol that occurs the longest code. Then shortens, while one fits, the code that
 * saves most for the room that it takes, which is its count times two to the power of its length.
 * That halves each time, so one pass over the order for each power finds the best in turn.
 * Returns false at once if no code could be short enough. */
FLOATS_STEP bool floats_choose_lengths(const uint32_t *counts, const uint8_t *order,
                                       uint8_t *ret_lengths) {
    uint32_t present_count = 0, most = 0;
    for (unsigned symbol = 0; symbol < FLOATS_SYMBOLS; symbol++) {
        ret_lengths[symbol] = counts[symbol] ? FLOATS_CODE_BITS : 0;
        present_count += counts[symbol] != 0;
        most = counts[symbol] > most ? counts[symbol] : most;
    }
    if (most < (FLOATS_GROUPS * FLOATS_GROUP_VALUES) >> 7) /* the mean would be over 7 bits */
        return false;

    uint32_t room = FLOATS_TABLE_SIZE - present_count;
    for (int power = 31 - FLOATS_LEADING_ZEROS(most) + FLOATS_CODE_BITS; power > 1 && room;
         power--) {
        for (uint32_t i = 0; i < present_count; i++) {
            uint32_t symbol = order[i], length = ret_lengths[symbol];
            if (counts[symbol] << length >> power == 1 && length > 1 &&
                FLOATS_TABLE_SIZE >> length <= room)
                room -= FLOATS_TABLE_SIZE >> ret_lengths[symbol]--;
        }
    }
    return true;
}

/* Codes are canonical: in order of length, and then of symbol. This is the symbol's code, padded
 * with zeros to FLOATS_CODE_BITS. */
FLOATS_STEP uint32_t floats_table_place(const uint8_t *lengths, unsigned symbol) {
    uint32_t place = 0;
    for (unsigned other = 0; other < FLOATS_SYMBOLS; other++)
        if (lengths[other] && lengths[other] < lengths[symbol] + (other < symbol))
            place += FLOATS_TABLE_SIZE >> lengths[other];
    return place;
}

FLOATS_STEP uint16_t floats_code(const uint8_t *lengths, unsigned symbol) {
    unsigned length = lengths[symbol];
    if (length == 0)
        return 0;
    return floats_entry(floats_table_place(lengths, symbol) >> (FLOATS_CODE_BITS - length), length);
}

FLOATS_STEP void floats_enter_in_table(const uint8_t *lengths, unsigned symbol, uint16_t *table) {
    unsigned length = lengths[symbol];
    if (length == 0)
        return;
    uint32_t place = floats_table_place(lengths, symbol);
    uint32_t end = place + (FLOATS_TABLE_SIZE >> length);
    for (; place < end && place < FLOATS_TABLE_SIZE; place++)
        table[place] = floats_entry(symbol, length);
}

FLOATS_STEP uint8_t floats_measure_lane(const struct floats_group *raw, unsigned lane,
                                        const uint8_t *lengths) {
    unsigned bits = 0;
    for (unsigned g = lane; g < FLOATS_GROUPS; g += FLOATS_LANES) {
        const struct floats_group group = raw[g];
        for (unsigned i = 0; i < FLOATS_GROUP_VALUES; i++)
            bits += lengths[floats_symbol(group.values[i])];
    }
    return (uint8_t)((bits + 7) / 8);
}

/* Codes go from their highest bit, and fill bytes from theirs. No more than `size` bytes are
 * written, even if the chunk has changed since it was measured. */
FLOATS_STEP void floats_encode_lane(const struct floats_group *raw, unsigned lane,
                                    const uint16_t *codes, struct floats_lows *ret_lows,
                                    uint8_t *ret_stream, uint32_t size) {
    uint32_t bits = 0, held = 0, at = 0;
    for (unsigned g = lane; g < FLOATS_GROUPS; g += FLOATS_LANES) {
        const struct floats_group group = raw[g];
        struct floats_lows lows;
        for (unsigned i = 0; i < FLOATS_GROUP_VALUES; i++) {
            uint16_t value = group.values[i], entry = codes[floats_symbol(value)];
            lows.bytes[i] = (uint8_t)(value << 1 | value >> 15);
            bits = bits << (entry & 0xf) | entry >> 4;
            for (held += entry & 0xf; held >= 8; held -= 8)
                if (at < size)
                    ret_stream[at++] = (uint8_t)(bits >> (held - 8));
        }
        ret_lows[g] = lows;
    }
    if (at < size)
        ret_stream[at] = (uint8_t)(bits << (8 - held));
}

/* The lane's stream starts at `at`. Nothing from `end` on is read, whatever the bytes say. */
FLOATS_STEP void floats_decode_lane(const struct floats_lows *all_lows, unsigned lane,
                                    const uint16_t *table, const uint8_t *streams, uint32_t at,
                                    uint32_t end, struct floats_group *ret_raw) {
    uint32_t bits = 0, held = 0;
    for (unsigned g = lane; g < FLOATS_GROUPS; g += FLOATS_LANES) {
        const struct floats_lows lows = all_lows[g];
        struct floats_group group;
        for (unsigned i = 0; i < FLOATS_GROUP_VALUES; i++) {
            for (; held < FLOATS_CODE_BITS; held += 8)
                bits = bits << 8 | (at < end ? streams[at++] : 0);
            uint16_t entry = table[bits >> (held - FLOATS_CODE_BITS) & (FLOATS_TABLE_SIZE - 1)];
            held -= entry & 0xf;
            group.values[i] =
                (uint16_t)(lows.bytes[i] << 15 | entry >> 4 << 7 | lows.bytes[i] >> 1);
        }
        ret_raw[g] = group;
    }
}
