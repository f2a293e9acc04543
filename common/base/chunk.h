/* The store's units: chunks, named by their contents, and blobs made of chunks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CHUNK_SIZE ((size_t)65536)

/* XXH3-128 with no seed. */
struct hash {
    uint64_t low, high;
};

/* Any run of bytes. Up to CHUNK_SIZE, `root` names its one chunk (none, if it is empty). A longer
 * one is cut into chunks, and `root` is the root of the blob that lists their hashes. */
struct blob {
    uint64_t size;
    struct hash root;
};

struct hash hash_of(const void *data, size_t size);

static inline bool hash_equal(struct hash a, struct hash b) {
    return a.low == b.low && a.high == b.high;
}

/* Names CHUNK_SIZE zeros. That chunk is never stored, and always readable. */
#define HASH_OF_ZEROS                                                                              \
    { 0x33b202d302b65caaULL, 0xfd5ee061c8433a0fULL }

static inline bool hash_is_of_zeros(struct hash hash) {
    return hash_equal(hash, (struct hash)HASH_OF_ZEROS);
}

static inline size_t chunk_count(uint64_t size) {
    return size / CHUNK_SIZE + (size % CHUNK_SIZE != 0);
}
