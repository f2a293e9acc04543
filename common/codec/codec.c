#include "common/codec/codec.h"

#include <lz4.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "common/base/chunk.h"
#include "common/base/failure.h"
#include "common/codec/floats.h"

#define ZSTD_LEVEL 1

_Static_assert(FLOATS_CODED_MAX <= CODED_SIZE_MAX && CODED_ALIGNMENT % FLOATS_ALIGNMENT == 0,
               "the store suits the float codec");

static size_t encode_zstd(struct encoder *encoder, const void *raw) {
    if (!encoder->zstd && !(encoder->zstd = ZSTD_createCCtx()))
        return 0;
    size_t size = ZSTD_compressCCtx(encoder->zstd, encoder->coded, CODED_SIZE_MAX, raw, CHUNK_SIZE,
                                    ZSTD_LEVEL);
    return ZSTD_isError(size) ? 0 : size;
}

size_t codec_encode(struct encoder *encoder, enum codec codec, const void *raw) {
    switch (codec) {
    case CODEC_LZ4:
        return (size_t)LZ4_compress_default(raw, (char *)encoder->coded, CHUNK_SIZE,
                                            CODED_SIZE_MAX);
    case CODEC_ZSTD:
        return encode_zstd(encoder, raw);
    case CODEC_FLOATS:
        return floats_encode(raw, encoder->coded);
    default:
        return 0;
    }
}

void encoder_free(struct encoder *encoder) {
    (void)ZSTD_freeCCtx(encoder->zstd);
}

int codec_decode(const struct packed *chunk, void *ret_raw) {
    size_t size = 0;
    switch (chunk->codec) {
    case CODEC_LZ4:
        size = (size_t)LZ4_decompress_safe(chunk->bytes, ret_raw, (int)chunk->size, CHUNK_SIZE);
        break;
    case CODEC_ZSTD:
        size = ZSTD_decompress(ret_raw, CHUNK_SIZE, chunk->bytes, chunk->size);
        if (ZSTD_getErrorCode(size) == ZSTD_error_memory_allocation)
            return fail_memory();
        break;
    case CODEC_FLOATS:
        size = floats_decode(chunk->bytes, chunk->size, ret_raw) ? CHUNK_SIZE : 0;
        break;
    default:
        break;
    }
    if (size != CHUNK_SIZE) /* no stored chunk is zeros, whereas the buffer might have been right */
        memset(ret_raw, 0, CHUNK_SIZE);
    return 0;
}
