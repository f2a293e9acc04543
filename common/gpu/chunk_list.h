/* Chunks of device memory: where each is, and its hash. */
#pragma once

#include "common/base/chunk.h"

struct zero_run {
    uint64_t start, end;
};

struct chunk_list {
    uint64_t *addresses;
    struct hash *hashes;
    size_t count;

    /* Most of a server's memory is an empty cache, whose chunks are not listed one by one. */
    struct zero_run *zero_runs;
    size_t run_count, run_capacity;
};

int chunk_list_reserve(struct chunk_list *list, size_t capacity);
void chunk_list_free(struct chunk_list *list);

static inline void chunk_list_add(struct chunk_list *list, uint64_t address, struct hash hash) {
    list->addresses[list->count] = address;
    list->hashes[list->count++] = hash;
}

/* Makes `to`, which may be `from`, hold the chosen chunks. It has the capacity. */
void chunk_list_select(const struct chunk_list *from, const bool *chosen, struct chunk_list *to);

int chunk_list_add_run(struct chunk_list *list, struct zero_run run);

/* Moves the long runs of zeros among the chunks from `first` on to `zero_runs`. */
int chunk_list_fold(struct chunk_list *list, size_t first);

/* For looking up rising addresses in a list whose own rise. */
struct chunk_cursor {
    const struct chunk_list *list;
    size_t chunk, run;
};

/* Whether the address is listed one by one, as chunk number `cursor->chunk`. */
bool chunk_cursor_seek(struct chunk_cursor *cursor, uint64_t address);

/* The hash of the chunk at the address, or NULL if the list has none. The answer is the same for
 * all chunks below *ret_end. */
const struct hash *chunk_cursor_find(struct chunk_cursor *cursor, uint64_t address,
                                     uint64_t *ret_end);
