/* Walks a blob's tree of hash lists. Each level is 4096 times smaller, so it is at most 5 deep. */
#pragma once

#include "common/base/chunk.h"

struct chunk_source {
    /* Reads and rehashes one chunk, which must have this size. Is never asked for zeros. */
    int (*read)(void *context, struct hash hash, void *buffer, size_t size);
    void *context;
};

/* The blob that lists the chunks of one that is longer than a chunk. */
static inline struct blob blob_list(const struct blob *blob) {
    return (struct blob){chunk_count(blob->size) * sizeof(struct hash), blob->root};
}

/* The range must lie within the blob. */
int blob_read(const struct chunk_source *source, const struct blob *blob, uint64_t offset,
              void *buffer, size_t size);

/* The names of `count` chunks, from number `first` on. */
int blob_hashes(const struct chunk_source *source, const struct blob *blob, size_t first,
                size_t count, struct hash *ret_hashes);
