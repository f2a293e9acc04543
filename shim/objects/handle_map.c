/* Open addressing under a sequence lock: a reader that overlaps a writer tries again. */
#include "shim/objects/handle_map.h"

#include "common/base/util.h"

#define FIRST_CAPACITY 1024

static void fill(struct handle_slot *slot, const void *key, void *value) {
    slot->key = key;
    slot->value = value;
}

bool handle_map_reserve(struct handle_map *map) {
    struct handle_table *old = map->table;
    if (old && map->count < old->mask / 2)
        return true;
    size_t capacity = old ? 2 * (old->mask + 1) : FIRST_CAPACITY;
    struct handle_table *table = allocate_apart(sizeof *table + capacity * sizeof *table->slots);
    if (!table)
        return false;
    table->mask = capacity - 1;
    table->outgrown = old;
    for (size_t i = 0; old && i <= old->mask; i++)
        if (old->slots[i].key)
            fill(&table->slots[handle_slot(table, old->slots[i].key)], old->slots[i].key,
                 old->slots[i].value);
    map->table = table;
    return true;
}

void handle_map_put(struct handle_map *map, const void *key, void *value) {
    struct handle_table *table = map->table;
    struct handle_slot *slot = &table->slots[handle_slot(table, key)];
    map->count += !slot->key;
    map->changes++;
    fill(slot, key, value);
    map->changes++;
}

void handle_map_remove(struct handle_map *map, const void *key, const void *value) {
    struct handle_table *table = map->table;
    if (!table || !key)
        return;
    size_t hole = handle_slot(table, key);
    if (table->slots[hole].value != value)
        return;

    /* Close the hole with any later entry that had to step over it. */
    map->changes++;
    for (size_t i = (hole + 1) & table->mask; table->slots[i].key; i = (i + 1) & table->mask) {
        size_t steps = (i - handle_home(table, table->slots[i].key)) & table->mask;
        if (steps >= ((i - hole) & table->mask)) {
            fill(&table->slots[hole], table->slots[i].key, table->slots[i].value);
            hole = i;
        }
    }
    fill(&table->slots[hole], NULL, NULL);
    map->changes++;
    map->count--;
}
