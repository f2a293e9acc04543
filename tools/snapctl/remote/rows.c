#include "tools/snapctl/remote/rows.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "common/codec/codec.h"

#define ROWS_MAGIC "GSNPROWS"

struct footer {
    uint64_t id;
    char magic[8];
    struct hash checksum; /* of all before it */
};

_Static_assert(sizeof(struct row) == 40 && sizeof(struct footer) == 32,
               "these are stored as they lie in memory");

void rows_free(struct rows *rows) {
    free(rows->items);
}

bool row_is_there(const struct remote *remote, const struct row *row) {
    const struct remote_file *file = remote_find(remote, REMOTE_PACK, row->pack);
    return file && file->size == row->pack_size;
}

uint64_t rows_id(const struct row *rows, size_t count) {
    return hash_of(rows, count * sizeof *rows).low;
}

int rows_stage(const struct remote *remote, const struct row *rows, size_t count,
               struct remote_file *file) {
    file->size = count * sizeof *rows + sizeof(struct footer);
    AUTO_FREE struct row *bytes = allocate(file->size, 1);
    struct footer *footer = mempcpy(bytes, rows, count * sizeof *rows);
    *footer = (struct footer){.id = file->id, .magic = ROWS_MAGIC};
    footer->checksum = hash_of(bytes, file->size - sizeof footer->checksum);
    return staging_write(&remote->staging, remote_name(file->kind, file->id).text, bytes,
                         file->size);
}

static bool is_sound(const struct row *row) {
    return row->raw_size > 0 && row->raw_size <= CHUNK_SIZE &&
           row->pack_size <= REMOTE_PACK_CHUNKS * CHUNK_SIZE &&
           (uint64_t)row->offset + row_stored_size(row) <= row->pack_size;
}

static int check(const struct row *rows, size_t size, uint64_t id) {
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

static int load(int folder, const char *name, uint64_t id, struct rows *rows) {
    struct stat status;
    AUTO_CLOSE int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) < 0)
        return errno == ENOENT ? fail(OUTCOME_DAMAGED, "is missing")
                               : fail_errno(errno, "cannot be read");
    size_t size = (size_t)status.st_size, count = size / sizeof *rows->items;
    TRY(array_reserve(&rows->items, &rows->capacity, rows->count + count + 1, sizeof *rows->items));
    int error = pread_all(fd, rows->items + rows->count, size, 0);
    TRY(error ? fail_errno(error, "cannot be read") : check(rows->items + rows->count, size, id));
    rows->count += count;
    return 0;
}

int rows_load(const struct remote *remote, enum remote_kind kind, uint64_t id, struct rows *rows) {
    struct remote_name name = remote_name(kind, id);
    int result = load(remote->staging.fd, name.text, id, rows);
    return result < 0
               ? fail(-result, "%s in %s %s", name.text, remote->address.name, failure_text())
               : 0;
}
