/* A picture of device memory: blocks laid end to end, and cut into cells of one size. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <stdio.h>

#define MAP_COLUMNS 60
#define MAP_CELLS_MAX (16 * MAP_COLUMNS)

/* A cell takes the last of these that any of its bytes has, so that every change shows. */
enum shade {
    SHADE_ZERO,
    SHADE_UNCHANGED,
    SHADE_CHANGED,
    SHADE_COUNT,
};

/* Start from {0}. */
struct map {
    uint64_t bytes[SHADE_COUNT];
    unsigned doublings; /* of the size of a cell */
    size_t count;
    struct cell {
        uint64_t address; /* of its first byte */
        enum shade shade;
    } cells[MAP_CELLS_MAX];
};

/* Does nothing if the map is NULL. */
void memory_map_append(struct map *map, uint64_t address, uint64_t size, enum shade shade);

/* `against` is the id of the snapshot that it was compared with, or NULL. */
void memory_map_print(const struct map *map, const char *against, FILE *file);
json_t *memory_map_json(const struct map *map, const char *against);
