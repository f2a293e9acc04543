/* Chunks of device memory: where each is, and its hash. */
#pragma once

#include "common/base/chunk.h"

struct chunk_list {
    uint64_t *addresses;
    struct hash *hashes;
    size_t count;
};

int chunk_list_reserve(struct chunk_list *list, size_t capacity);
void chunk_list_free(struct chunk_list *list);

static inline void chunk_list_add(struct chunk_list *list, uint64_t address, struct hash hash) {
    list->addresses[list->count] = address;
    list->hashes[list->count++] = hash;
}

/* Makes `to`, which may be `from`, hold the chosen chunks. It has the capacity. */
void chunk_list_select(const struct chunk_list *from, const bool *chosen, struct chunk_list *to);
