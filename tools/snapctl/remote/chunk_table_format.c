#include "tools/snapctl/remote/chunk_table_format.h"

#include <string.h>

#include "common/base/failure.h"
#include "common/codec/codec.h"

#define ROWS_MAGIC "GSNPROWS"

struct footer {
    uint64_t id;
    char magic[8];
    struct hash checksum; /* of all before it */
};

_Static_assert(sizeof(struct row) == 40 && sizeof(struct footer) == 32,
               "these are stored as they lie in memory");

uint64_t row_file_size(size_t count) {
    return count * sizeof(struct row) + sizeof(struct footer);
}

void row_file_fill(void *bytes, const struct row *rows, size_t count, uint64_t id) {
    struct footer *footer = mempcpy(bytes, rows, count * sizeof *rows);
    *footer = (struct footer){.id = id, .magic = ROWS_MAGIC};
    footer->checksum = hash_of(bytes, row_file_size(count) - sizeof footer->checksum);
}

static bool is_sound(const struct row *row) {
    return row->raw_size > 0 && row->raw_size <= CHUNK_SIZE &&
           row->pack_size <= REMOTE_PACK_CHUNKS * CHUNK_SIZE &&
           (uint64_t)row->offset + row_stored_size(row) <= row->pack_size;
}

int row_file_check(const void *bytes, size_t size, uint64_t id) {
    const struct row *rows = bytes;
    size_t count = size / sizeof *rows;
    const struct footer *footer = (const void *)(rows + count);
    if (size % sizeof *rows != sizeof *footer || footer->id != id ||
        memcmp(footer->magic, ROWS_MAGIC, sizeof footer->magic) != 0 ||
        !hash_equal(footer->checksum, hash_of(rows, size - sizeof footer->checksum)))
        return fail(OUTCOME_DAMAGED, "does not match its checksum");
    for (size_t i = 0; i < count; i++) {
        if (rows[i].codec >= CODEC_END)
            return fail(OUTCOME_REFUSED, "uses a codec from a newer gpusnap");
        if (!is_sound(&rows[i]))
            return fail(OUTCOME_DAMAGED, "is malformed");
    }
    return 0;
}
