#include <criterion/criterion.h>

#include "common/base/chunk.h"
#include "common/base/util.h"
#include "tests/unit/codec/samples.h"

static struct floats_group raw[FLOATS_GROUPS], decoded[FLOATS_GROUPS];
static _Alignas(FLOATS_ALIGNMENT) unsigned char coded[FLOATS_CODED_MAX];

/* From a copy of that very size, so that ASan sees a read past its end. */
static bool decodes_to_raw(size_t size) {
    AUTO_FREE void *exact = aligned_alloc(FLOATS_ALIGNMENT, size);
    memcpy(exact, coded, size);
    memset(decoded, 0xa5, sizeof decoded);
    return floats_decode(exact, size, decoded) && memcmp(raw, decoded, sizeof raw) == 0;
}

static size_t round_trip(enum sample sample, unsigned seed) {
    sample_make(sample, seed, raw);
    size_t size = floats_encode(raw, coded);
    cr_assert(size == 0 || decodes_to_raw(size), "sample %d, seed %u", sample, seed);
    return size;
}

Test(floats, weights_shrink) {
    cr_expect(round_trip(SAMPLE_BF16, 1) - 1 < CHUNK_SIZE * 100 / 145);
    cr_expect(round_trip(SAMPLE_FP16, 1) - 1 < CHUNK_SIZE * 100 / 113);
    cr_expect(round_trip(SAMPLE_FP32, 1) - 1 < CHUNK_SIZE * 100 / 110);
}

Test(floats, odd_chunks_come_back_exactly) {
    for (unsigned seed = 0; seed < 256; seed += 51) {
        cr_expect_eq(round_trip(SAMPLE_CONSTANT, seed), floats_coded_size(CHUNK_SIZE / 16));
        cr_expect(round_trip(SAMPLE_LONG_TAIL, seed));
        cr_expect(round_trip(SAMPLE_ONE_LANE, seed));
    }
}

Test(floats, what_would_shrink_too_little_is_left_raw) {
    size_t largest = 0;
    for (unsigned symbols = 2; symbols <= 140; symbols += symbols < 100 ? 7 : 1)
        largest = MAX(round_trip(SAMPLE_SPREAD, symbols - 1), largest);
    cr_expect(largest > FLOATS_CODED_MAX - 128 && largest <= FLOATS_CODED_MAX, "%zu", largest);
    cr_expect_eq(round_trip(SAMPLE_SPREAD, 127), 0);
    cr_expect_eq(round_trip(SAMPLE_NOISE, 1), 0);
}

Test(floats, the_bytes_are_those_of_the_format) {
    for (unsigned g = 0; g < FLOATS_GROUPS; g++)
        raw[g] = (struct floats_group){{0x3f80, 0x3f80, 0x3f80, 0x3f80, 0xc001, 0x3f80, 0, 0x3f80}};
    memset(coded, 0xa5, sizeof coded);
    cr_assert_eq(floats_encode(raw, coded), 128 + 256 + 32768 + 256 * 20);

    /* Symbol 0x7f is 0, 0x00 is 10 and 0x80 is 11, so each group is 0000 11 0 10 0. */
    const unsigned char lengths[128] = {[0] = 0x02, [0x3f] = 0x10, [0x40] = 0x02};
    cr_expect_arr_eq(coded, lengths, sizeof lengths);
    cr_expect(coded[128] == 20 && coded[383] == 20);
    cr_expect_arr_eq(coded + 384, "\0\0\0\0\3\0\0\0", 8);
    cr_expect_arr_eq(coded + 384 + 32768, "\x0d\x03\x40\xd0\x34\x0d", 6);
}

Test(floats, damage_is_decoded_within_bounds) {
    unsigned state = 1;
    for (unsigned round = 0; round < 40; round++) {
        size_t size = round_trip(SAMPLE_BF16, 1);
        if (round % 2)
            size = floats_coded_size((uint32_t)rand_r(&state) % 8000);
        else
            for (unsigned i = 0; i < 384; i++)
                coded[i] = (unsigned char)(round ? rand_r(&state) : 0xff);
        cr_expect_not(decodes_to_raw(size));
    }
    const size_t sizes[] = {0, sizeof(struct floats_head) - 16, 40001, FLOATS_CODED_MAX + 16};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        cr_expect_not(floats_decode(coded, sizes[i], decoded));
}
