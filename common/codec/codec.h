/* The ways in which a full-sized chunk can be stored. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The numbers are part of the format. */
enum codec {
    CODEC_NONE,
    CODEC_LZ4,
    CODEC_ZSTD,
    CODEC_FLOATS,
    CODEC_END,
    CODEC_AUTO = 255, /* may be asked for, and is never stored */
};

/* Wherever a coded chunk starts, it then touches no more pages than a raw one. */
#define CODED_SIZE_MAX 61440
#define CODED_ALIGNMENT 16

/* A chunk as it is stored. */
struct packed {
    void *bytes;
    uint32_t size;
    enum codec codec;
};

/* What one thread keeps between chunks. Start from {0}. */
struct encoder {
    struct ZSTD_CCtx_s *zstd;
    _Alignas(CODED_ALIGNMENT) unsigned char coded[CODED_SIZE_MAX];
};

/* Leaves the result in `coded` and returns its size: 0 if the chunk is best left raw. */
size_t codec_encode(struct encoder *encoder, enum codec codec, const void *raw);
void encoder_free(struct encoder *encoder);

/* Damage gives wrong bytes, which the chunk's hash will show. Fails only for want of memory. */
int codec_decode(const struct packed *chunk, void *ret_raw);
