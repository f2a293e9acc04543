#include <criterion/criterion.h>

#include "common/base/chunk.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/memory_chart.h"

#define BASE 0x200000000000

static char *printed(const struct map *map, const char *against) {
    char *text;
    size_t size;
    FILE *file = open_memstream(&text, &size);
    memory_map_print(map, against, file);
    fclose(file);
    return text;
}

Test(map, one_changed_byte_shows_in_a_whole_card) {
    static struct map map;
    memory_map_append(&map, BASE, 20 * GIB - 1, SHADE_UNCHANGED);
    memory_map_append(&map, BASE + 20 * GIB - 1, 1, SHADE_CHANGED);
    memory_map_append(&map, BASE + 100 * GIB, 60 * GIB, SHADE_ZERO);

    AUTO_JSON json_t *document = memory_map_json(&map, NULL);
    cr_assert_eq(json_number(document, "cell_bytes"), 128 * MIB);
    cr_assert_eq(map.count, 640);
    for (size_t i = 0; i < map.count; i++) {
        enum shade in_first_block = i == 159 ? SHADE_CHANGED : SHADE_UNCHANGED;
        cr_assert_eq(map.cells[i].shade, i < 160 ? in_first_block : SHADE_ZERO);
        cr_assert_eq(map.cells[i].address, BASE + i * 128 * MIB + (i < 160 ? 0 : 80 * GIB));
    }
}

Test(map, rows_start_with_their_address_and_a_key_follows) {
    static struct map map;
    memory_map_append(&map, BASE, 59 * CHUNK_SIZE, SHADE_ZERO);
    memory_map_append(&map, BASE + GIB, 2 * CHUNK_SIZE + 1, SHADE_CHANGED);
    AUTO_FREE char *text = printed(&map, NULL);
    cr_expect_str_eq(
        text, "\nDevice memory, 64.0 KiB to a mark\n"
              "  0x200000000000  ...........................................................#\n"
              "  0x200040010000  ##\n"
              "  . zero: 3.7 MiB  # data: 128.0 KiB\n");
    AUTO_FREE char *compared = printed(&map, "abc");
    cr_expect(strstr(compared, "to a mark, against abc\n"));
    cr_expect(strstr(compared, "  = unchanged: 0 B  # changed: 128.0 KiB\n"));
}

Test(map, nothing_is_printed_for_no_memory) {
    static struct map map;
    AUTO_FREE char *text = printed(&map, NULL);
    cr_expect_str_empty(text);
}
