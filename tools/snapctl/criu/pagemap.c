/* The file is two magic numbers and then Protocol Buffers messages, each after its 32-bit size: a
 * head, and an entry for each run. All their fields are varints. */
#include "tools/snapctl/criu/pagemap.h"

#include "common/base/failure.h"
#include "tools/snapctl/criu/protobuf.h"

#define ADDRESS_END ((uint64_t)1 << 57)

static const uint32_t magic[] = {0x54564319, 0x56084025};

enum {
    HEAD_FILE_NUMBER = 1,
    ENTRY_ADDRESS = 1,
    ENTRY_PAGES_32 = 2,
    ENTRY_FLAGS = 4,
    ENTRY_PAGES = 5,
    FIELD_END,
};

enum {
    FLAG_LAZY = 2,
    FLAG_PRESENT = 4,
};

struct message {
    uint64_t values[FIELD_END];
    uint8_t *places[FIELD_END]; /* NULL for a field that is absent */
};

static int unknown_format(void) {
    return fail(OUTCOME_FAILED, "CRIU's pagemap has a format that gpusnap does not know");
}

/* A field that is unknown might change what the pages file means, so it is refused. */
static int read_message(struct span *file, struct message *ret_message) {
    struct span rest;
    if (!protobuf_next_entry(file, &rest))
        return unknown_format();
    *ret_message = (struct message){0};
    for (struct field field; rest.size;) {
        if (!protobuf_next(&rest, &field) || !field.number_at || field.id >= FIELD_END)
            return unknown_format();
        ret_message->values[field.id] = field.number;
        ret_message->places[field.id] = (uint8_t *)field.number_at;
    }
    return 0;
}

static int add_windows(struct page_map *map, const struct page_run *run) {
    uint64_t address = run->address - run->address % CHUNK_SIZE;
    if (map->window_count && map->windows[map->window_count - 1].address == address)
        address += CHUNK_SIZE;
    for (; address < run->address + run->size; address += CHUNK_SIZE) {
        TRY(array_reserve(&map->windows, &map->window_capacity, map->window_count + 1,
                          sizeof *map->windows));
        map->windows[map->window_count++] = (struct window){address, (size_t)(run - map->runs)};
    }
    return 0;
}

static int add_run(struct page_map *map, const struct message *entry) {
    uint64_t address = entry->values[ENTRY_ADDRESS];
    uint64_t pages = entry->values[entry->places[ENTRY_PAGES] ? ENTRY_PAGES : ENTRY_PAGES_32];
    const struct page_run *last = map->run_count ? &map->runs[map->run_count - 1] : NULL;
    if ((entry->values[ENTRY_FLAGS] & ~(uint64_t)FLAG_LAZY) != FLAG_PRESENT ||
        address % PAGE_BYTES || address >= ADDRESS_END || pages == 0 ||
        pages > ADDRESS_END / PAGE_BYTES || (last && address < last->address + last->size))
        return unknown_format();

    TRY(array_reserve(&map->runs, &map->run_capacity, map->run_count + 1, sizeof *map->runs));
    struct page_run *run = &map->runs[map->run_count++];
    *run =
        (struct page_run){address, pages * PAGE_BYTES, map->file_size, entry->places[ENTRY_FLAGS]};
    map->file_size += run->size;
    return add_windows(map, run);
}

int page_map_parse(struct page_map *map) {
    if (map->size < sizeof magic || memcmp(map->bytes, magic, sizeof magic) != 0)
        return unknown_format();
    struct span file = {(char *)map->bytes + sizeof magic, map->size - sizeof magic};
    struct message message;
    TRY(read_message(&file, &message));
    map->file_number = message.values[HEAD_FILE_NUMBER];
    map->head_size = map->size - file.size;
    while (file.size) {
        TRY(read_message(&file, &message));
        TRY(add_run(map, &message));
    }
    return 0;
}

void page_map_free(struct page_map *map) {
    free(map->bytes);
    free(map->runs);
    free(map->windows);
}

struct page_walk page_walk(const struct page_map *map, size_t first_window, size_t count) {
    const struct window *first = &map->windows[first_window];
    return (struct page_walk){&map->runs[first->first_run], &map->runs[map->run_count - 1],
                              first->address, first[count - 1].address + CHUNK_SIZE};
}

bool page_walk_next(struct page_walk *walk, struct page_run *ret_part) {
    const struct page_run *run = walk->next;
    if (run > walk->last || run->address >= walk->end)
        return false;
    walk->next++;
    uint64_t start = MAX(run->address, walk->start);
    *ret_part = (struct page_run){start, MIN(run->address + run->size, walk->end) - start,
                                  run->offset + (start - run->address), run->flags};
    return true;
}

bool page_run_is_lazy(const struct page_run *run) {
    return *run->flags & FLAG_LAZY;
}

void page_run_make_eager(const struct page_run *run) {
    *run->flags &= (uint8_t)~FLAG_LAZY;
}

void page_map_omit_lazy(struct page_map *map) {
    map->file_size = 0;
    for (struct page_run *run = map->runs; run < map->runs + map->run_count; run++) {
        run->offset = map->file_size;
        if (page_run_is_lazy(run))
            *run->flags &= (uint8_t)~FLAG_PRESENT;
        else
            map->file_size += run->size;
    }
}
