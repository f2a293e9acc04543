/* Where each chunk lies: a table in memory, rebuilt from the packs' own. It has no lock. */
#pragma once

#include "common/base/chunk.h"

struct location {
    struct hash hash;
    uint32_t pack; /* a number that the index's owner gives meaning to */
    uint32_t offset, size;
    bool used : 1;    /* by the snapshot being written */
    bool checked : 1; /* its writer has reread it, or takes it on trust */
    uint8_t codec;
    uint16_t coded_size; /* unless the codec is none */
};

static inline uint32_t location_stored_size(const struct location *location) {
    return location->codec ? location->coded_size : location->size;
}

/* Start from {0}. */
struct index {
    struct location *locations;
    size_t count, capacity;
    uint32_t *slots; /* open addressing, at most half full: 0, or 1 + a place in `locations` */
    size_t slot_count;
};

/* Reserves space for `more` locations. Moves those that are there. */
int index_reserve(struct index *index, size_t more);

/* Uses reserved space. If the hash is already there, that location stays and is returned. */
struct location *index_add(struct index *index, const struct location *location);

/* NULL if it is not there. */
struct location *index_find(const struct index *index, struct hash hash);

/* Announces a find or an add, so that the wait for memory overlaps with other work. */
static inline void index_prefetch(const struct index *index, struct hash hash) {
    if (index->slots)
        __builtin_prefetch(&index->slots[hash.low & (index->slot_count - 1)]);
}

#define INDEX_LOOKAHEAD 16

/* Follows that, for a hash that is likely to be asked for with the locations after it. */
static inline void index_prefetch_run(const struct index *index, struct hash hash) {
    uint32_t number = index->slots ? index->slots[hash.low & (index->slot_count - 1)] : 0;
    for (size_t i = number; i && i <= index->count && i < number + (size_t)INDEX_LOOKAHEAD; i += 2)
        __builtin_prefetch(&index->locations[i - 1]);
}

void index_free(struct index *index);
