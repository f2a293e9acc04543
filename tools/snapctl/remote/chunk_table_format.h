/* The bytes of a table or a map: rows that say where on a remote each chunk lies. */
#pragma once

#include "common/base/chunk.h"

#define REMOTE_PACK_CHUNKS 256 /* at most; 16 MiB, since a pack moves as a whole */
#define ROW_FILE_ROWS_MAX ((size_t)1 << 26)

/* As it is stored. */
struct row {
    struct hash hash;
    uint64_t pack;
    uint32_t pack_size, offset, raw_size;
    uint16_t coded_size, codec;
};

static inline uint32_t row_stored_size(const struct row *row) {
    return row->codec ? row->coded_size : row->raw_size;
}

uint64_t row_file_size(size_t count);
void row_file_fill(void *bytes, const struct row *rows, size_t count, uint64_t id);

/* A failure's text goes after the file's name. The rows are at the start of `bytes`. */
int row_file_check(const void *bytes, size_t size, uint64_t id);
