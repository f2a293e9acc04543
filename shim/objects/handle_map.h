/* A map from handles to objects that is read on every call, so readers take no lock and write
 * nothing. Writers must exclude each other. Start from {0}. */
#pragma once

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct handle_map {
    _Atomic uint64_t changes; /* odd while a writer is at work */
    struct handle_table *_Atomic table;
    size_t count;
};

struct handle_table {
    size_t mask;
    struct handle_table *outgrown; /* never freed, since a reader may still be in it */
    struct handle_slot {
        const void *_Atomic key;
        void *_Atomic value;
    } slots[];
};

static inline size_t handle_home(const struct handle_table *table, const void *key) {
    return (uintptr_t)key * 0x9E3779B97F4A7C15 >> 32 & table->mask;
}

/* The key's slot, or the empty one where it would go. */
static inline size_t handle_slot(const struct handle_table *table, const void *key) {
    size_t index = handle_home(table, key);
    for (const void *held; (held = table->slots[index].key) && held != key;)
        index = (index + 1) & table->mask;
    return index;
}

static inline void *handle_map_get(const struct handle_map *map, const void *key) {
    for (;; sched_yield()) {
        uint64_t changes = map->changes;
        const struct handle_table *table = map->table;
        void *value = table && key ? table->slots[handle_slot(table, key)].value : NULL;
        if (changes % 2 == 0 && map->changes == changes)
            return value;
    }
}

/* Makes sure that one more put will find a slot. */
bool handle_map_reserve(struct handle_map *map);

/* Replaces any value that the key has. Neither may be NULL. */
void handle_map_put(struct handle_map *map, const void *key, void *value);

/* Does nothing unless the key has this value. */
void handle_map_remove(struct handle_map *map, const void *key, const void *value);
