#include "common/codec/floats.h"

#include <string.h>

#include "common/base/chunk.h"

_Static_assert(FLOATS_GROUPS * sizeof(struct floats_group) == CHUNK_SIZE, "it codes whole chunks");

size_t floats_encode(const void *raw, void *ret_coded) {
    const struct floats_group *groups = raw;
    uint32_t counts[FLOATS_SYMBOLS] = {0};
    for (unsigned g = 0; g < FLOATS_GROUPS; g++)
        for (unsigned i = 0; i < FLOATS_GROUP_VALUES; i++)
            counts[floats_symbol(groups[g].values[i])]++;
    uint8_t order[FLOATS_SYMBOLS] = {0}, lengths[FLOATS_SYMBOLS];
    for (unsigned symbol = 0; symbol < FLOATS_SYMBOLS; symbol++)
        floats_rank_symbol(counts, symbol, order);
    if (!floats_choose_lengths(counts, order, lengths))
        return 0;

    struct floats_head *head = ret_coded;
    uint32_t stream_bytes = 0;
    for (unsigned lane = 0; lane < FLOATS_LANES; lane++)
        stream_bytes += head->stream_sizes[lane] = floats_measure_lane(groups, lane, lengths);
    if (stream_bytes > FLOATS_STREAMS_MAX)
        return 0;

    uint16_t codes[FLOATS_SYMBOLS];
    for (unsigned symbol = 0; symbol < FLOATS_SYMBOLS; symbol++)
        codes[symbol] = floats_code(lengths, symbol);
    for (unsigned pair = 0; pair < FLOATS_SYMBOLS / 2; pair++)
        head->lengths[pair] = (uint8_t)(lengths[2 * pair] | lengths[2 * pair + 1] << 4);
    uint8_t *stream = (uint8_t *)(head + 1);
    for (unsigned lane = 0; lane < FLOATS_LANES; stream += head->stream_sizes[lane++])
        floats_encode_lane(groups, lane, codes, head->lows, stream, head->stream_sizes[lane]);
    size_t size = floats_coded_size(stream_bytes);
    memset(stream, 0, size - sizeof *head - stream_bytes);
    return size;
}

bool floats_decode(const void *coded, size_t size, void *ret_raw) {
    if (!floats_size_is_sound(size))
        return false;
    const struct floats_head *head = coded;
    uint8_t lengths[FLOATS_SYMBOLS];
    uint16_t table[FLOATS_TABLE_SIZE] = {0};
    for (unsigned symbol = 0; symbol < FLOATS_SYMBOLS; symbol++)
        lengths[symbol] = floats_length_in(head, symbol);
    for (unsigned symbol = 0; symbol < FLOATS_SYMBOLS; symbol++)
        floats_enter_in_table(lengths, symbol, table);
    for (unsigned lane = 0, at = 0; lane < FLOATS_LANES; at += head->stream_sizes[lane++])
        floats_decode_lane(head->lows, lane, table, (const uint8_t *)(head + 1), at,
                           (uint32_t)(size - sizeof *head), ret_raw);
    return true;
}
