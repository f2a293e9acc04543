#include "common/store/blob.h"

#include "common/base/failure.h"
#include "common/base/util.h"

static int read_chunk(const struct chunk_source *source, struct hash hash, void *buffer,
                      size_t size) {
    if (size != CHUNK_SIZE || !hash_is_of_zeros(hash))
        return source->read(source->context, hash, buffer, size);
    memset(buffer, 0, size);
    return 0;
}

static int read_part(const struct chunk_source *source, struct hash hash, size_t chunk_size,
                     size_t skip, void *buffer, size_t size) {
    if (size == chunk_size)
        return read_chunk(source, hash, buffer, size);
    AUTO_FREE char *whole = malloc(chunk_size);
    if (!whole)
        return fail_memory();
    TRY(read_chunk(source, hash, whole, chunk_size));
    memcpy(buffer, whole + skip, size);
    return 0;
}

int blob_read(const struct chunk_source *source, const struct blob *blob, uint64_t offset,
              void *buffer, size_t size) {
    if (size == 0)
        return 0;
    size_t first = offset / CHUNK_SIZE;
    size_t count = chunk_count(offset + size) - first;
    AUTO_FREE struct hash *hashes = calloc(count, sizeof *hashes);
    if (!hashes)
        return fail_memory();
    TRY(blob_hashes(source, blob, first, count, hashes));

    for (size_t i = 0, done = 0; i < count; i++) {
        size_t chunk_size = MIN(CHUNK_SIZE, blob->size - (first + i) * CHUNK_SIZE);
        size_t skip = (offset + done) % CHUNK_SIZE;
        size_t part = MIN(chunk_size - skip, size - done);
        TRY(read_part(source, hashes[i], chunk_size, skip, (char *)buffer + done, part));
        done += part;
    }
    return 0;
}

int blob_hashes(const struct chunk_source *source, const struct blob *blob, size_t first,
                size_t count, struct hash *ret_hashes) {
    if (blob->size > CHUNK_SIZE) {
        struct blob list = blob_list(blob);
        return blob_read(source, &list, first * sizeof(struct hash), ret_hashes,
                         count * sizeof(struct hash));
    }
    if (count)
        ret_hashes[0] = blob->root;
    return 0;
}
