#include "tools/snapctl/remote/chunk_table.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

void rows_free(struct rows *rows) {
    free(rows->items);
}

static int compare_places(const void *left, const void *right) {
    const struct row *a = left, *b = right;
    if (a->pack != b->pack)
        return a->pack < b->pack ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

void rows_sort(struct rows *rows) {
    if (rows->count)
        qsort(rows->items, rows->count, sizeof *rows->items, compare_places);
}

bool row_is_there(const struct remote *remote, const struct row *row) {
    const struct remote_file *file = remote_find(remote, REMOTE_PACK, row->pack);
    return file && file->size == row->pack_size && !file->is_damaged;
}

uint64_t rows_id(const struct row *rows, size_t count) {
    return hash_of(rows, count * sizeof *rows).low;
}

int rows_stage(const struct remote *remote, const struct row *rows, size_t count,
               struct remote_file *file) {
    if (count > ROW_FILE_ROWS_MAX)
        return fail(OUTCOME_REFUSED, "a snapshot on a remote has at most %zu chunks, not %zu",
                    ROW_FILE_ROWS_MAX, count);
    file->size = row_file_size(count);
    AUTO_FREE void *bytes = allocate(file->size, 1);
    row_file_fill(bytes, rows, count, file->id);
    return staging_write(&remote->staging, remote_name(file->kind, file->id).text, bytes,
                         file->size);
}

static int load(int folder, const char *name, uint64_t id, struct rows *rows) {
    struct stat status;
    AUTO_CLOSE int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) < 0)
        return errno == ENOENT ? fail(OUTCOME_DAMAGED, "is missing")
                               : fail_errno(errno, "cannot be read");
    size_t size = (size_t)status.st_size, count = size / sizeof *rows->items;
    if (count > ROW_FILE_ROWS_MAX)
        return fail(OUTCOME_DAMAGED, "has more than %zu rows", ROW_FILE_ROWS_MAX);
    TRY(array_reserve(&rows->items, &rows->capacity, rows->count + count + 1, sizeof *rows->items));
    int error = pread_all(fd, rows->items + rows->count, size, 0);
    TRY(error ? fail_errno(error, "cannot be read")
              : row_file_check(rows->items + rows->count, size, id));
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
