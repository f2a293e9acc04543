/* Says how far each codec shrinks the whole chunks of a file, such as a model's weights, and checks
 * that the float codec gives them back. Needs no GPU. */
#include <err.h>
#include <lz4.h>
#include <string.h>
#include <zstd.h>

#include "common/base/chunk.h"
#include "common/base/util.h"
#include "common/codec/floats.h"

static _Alignas(FLOATS_ALIGNMENT) char raw[CHUNK_SIZE], coded[CHUNK_SIZE], decoded[CHUNK_SIZE];

/* Each gives the coded size, or 0 if the chunk would stay raw. */

static size_t by_lz4(void) {
    return (size_t)LZ4_compress_default(raw, coded, CHUNK_SIZE, CHUNK_SIZE);
}

static size_t by_zstd(void) {
    size_t size = ZSTD_compress(coded, CHUNK_SIZE, raw, CHUNK_SIZE, 1);
    return ZSTD_isError(size) ? 0 : size;
}

static size_t by_floats(void) {
    size_t size = floats_encode(raw, coded);
    if (size && (!floats_decode(coded, size, decoded) || memcmp(raw, decoded, CHUNK_SIZE) != 0))
        errx(1, "the float codec changed a chunk");
    return size;
}

static struct {
    const char *name;
    size_t (*code)(void);
    uint64_t bytes;
} codecs[] = {{"lz4", by_lz4, 0}, {"zstd", by_zstd, 0}, {"floats", by_floats, 0}};

int main(int count, char **words) {
    if (count != 2)
        errx(2, "usage: codecs FILE");
    FILE *file = fopen(words[1], "re");
    uint64_t raw_bytes = 0;
    for (; file && fread(raw, CHUNK_SIZE, 1, file) == 1; raw_bytes += CHUNK_SIZE) {
        for (size_t i = 0; i < COUNT_OF(codecs); i++) {
            size_t size = codecs[i].code();
            codecs[i].bytes += size ? size : CHUNK_SIZE;
        }
    }
    if (!file || ferror(file))
        err(1, "cannot read %s", words[1]);
    (void)fclose(file);
    if (raw_bytes == 0)
        errx(1, "%s is shorter than a chunk of %zu bytes", words[1], CHUNK_SIZE);

    printf("{\"bytes\": %llu", (unsigned long long)raw_bytes);
    for (size_t i = 0; i < COUNT_OF(codecs); i++)
        printf(", \"%s\": %.3f", codecs[i].name, (double)raw_bytes / (double)codecs[i].bytes);
    puts("}");
    return 0;
}
