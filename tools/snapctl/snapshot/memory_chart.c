#include "tools/snapctl/snapshot/memory_chart.h"

#include "common/base/chunk.h"
#include "tools/snapctl/base/output.h"

static const char marks[SHADE_COUNT] = {'.', '=', '#'};

static uint64_t cell_bytes(const struct map *map) {
    return (uint64_t)CHUNK_SIZE << map->doublings;
}

static uint64_t total_bytes(const struct map *map) {
    return map->bytes[SHADE_ZERO] + map->bytes[SHADE_UNCHANGED] + map->bytes[SHADE_CHANGED];
}

static void merge_pairs(struct map *map) {
    for (size_t i = 0; i < MAP_CELLS_MAX / 2; i++) {
        const struct cell *pair = &map->cells[2 * i];
        map->cells[i] = (struct cell){pair[0].address, MAX(pair[0].shade, pair[1].shade)};
    }
    map->count = MAP_CELLS_MAX / 2;
    map->doublings++;
}

void memory_map_append(struct map *map, uint64_t address, uint64_t size, enum shade shade) {
    for (uint64_t done = 0, length; map && done < size; done += length) {
        uint64_t filled = total_bytes(map) % cell_bytes(map);
        if (filled == 0 && map->count == MAP_CELLS_MAX)
            merge_pairs(map);
        if (filled == 0)
            map->cells[map->count++] = (struct cell){address + done, shade};
        struct cell *cell = &map->cells[map->count - 1];
        cell->shade = MAX(cell->shade, shade);
        length = MIN(size - done, cell_bytes(map) - filled);
        map->bytes[shade] += length;
    }
}

static void spell(const struct map *map, char ret_text[MAP_CELLS_MAX + 1]) {
    for (size_t i = 0; i < map->count; i++)
        ret_text[i] = marks[map->cells[i].shade];
    ret_text[map->count] = '\0';
}

void memory_map_print(const struct map *map, const char *against, FILE *file) {
    if (map->count == 0)
        return;
    char text[MAP_CELLS_MAX + 1];
    spell(map, text);
    fprintf(file, "\nDevice memory, %s to a mark%s%s\n", size_text(cell_bytes(map)).text,
            against ? ", against " : "", against ? against : "");
    for (size_t i = 0; i < map->count; i += MAP_COLUMNS)
        fprintf(file, "  %14s  %.*s\n", address_text(map->cells[i].address).text, MAP_COLUMNS,
                text + i);

    const char *const names[SHADE_COUNT] = {"zero", against ? "unchanged" : NULL,
                                            against ? "changed" : "data"};
    for (size_t shade = 0; shade < SHADE_COUNT; shade++)
        if (names[shade])
            fprintf(file, "  %c %s: %s", marks[shade], names[shade],
                    size_text(map->bytes[shade]).text);
    fputc('\n', file);
}

json_t *memory_map_json(const struct map *map, const char *against) {
    char text[MAP_CELLS_MAX + 1];
    spell(map, text);
    json_t *document = json_pack("{soss}", "against", json_text(against), "cells", text);
    json_put(document, "cell_bytes", json_count(cell_bytes(map)));
    json_put(document, "zero_bytes", json_count(map->bytes[SHADE_ZERO]));
    json_put(document, "unchanged_bytes", json_count(map->bytes[SHADE_UNCHANGED]));
    json_put(document, "changed_bytes", json_count(map->bytes[SHADE_CHANGED]));
    return document;
}
