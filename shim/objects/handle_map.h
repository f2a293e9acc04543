/* A map from handles to objects that is read on every call, so readers take no lock and write
 * nothing. Writers must exclude each other. Start from {0}. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct handle_map {
    _Atomic uint64_t changes; /* odd while a writer is at work */
    struct handle_table *_Atomic table;
    size_t count;
};

void *handle_map_get(const struct handle_map *map, const void *key);

/* Makes sure that one more put will find room. */
bool handle_map_reserve(struct handle_map *map);

/* Replaces any value that the key has. Neither may be NULL. */
void handle_map_put(struct handle_map *map, const void *key, void *value);

/* Does nothing unless the key has this value. */
void handle_map_remove(struct handle_map *map, const void *key, const void *value);
