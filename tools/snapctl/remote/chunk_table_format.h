/* The bytes of a table or a map: rows that say where on a remote each chunk lies.
 *
 * The rows have 40 bytes each. After them come the file's id (8 bytes), "GSNPROWS", and the hash
 * of all that is before it (16 bytes). Numbers are little-endian. */
#pragma once

#include "common/base/chunk.h"

#define REMOTE_PACK_CHUNKS 256 /* at most; 16 MiB, since a pack moves as a whole */
#define ROW_FILE_ROWS_MAX ((size_t)1 << 26)

/* As it is stored. */
struct row {
    struct hash hash;   /* of the raw bytes */
    uint64_t pack;      /* its id */
    uint32_t pack_size; /* a push ignores the row unless the pack is there with this size */
    uint32_t offset, raw_size;
    uint16_t coded_size, codec; /* as in a store's pack; both 0 for a raw chunk */
};

static inline uint32_t row_stored_size(const struct row *row) {
    return row->codec ? row->coded_size : row->raw_size;
}

uint64_t row_file_size(size_t count);
void row_file_fill(void *bytes, const struct row *rows, size_t count, uint64_t id);

/* A failure's text goes after the file's name. The rows are at the start of `bytes`. */
int row_file_check(const void *bytes, size_t size, uint64_t id);
