#include "common/gpu/chunk_list.h"

#include "common/base/failure.h"
#include "common/base/huge_pages.h"
#include "common/base/util.h"

#define LONG_RUN_CHUNKS (16 * MIB / CHUNK_SIZE)

int chunk_list_reserve(struct chunk_list *list, size_t capacity) {
    *list = (struct chunk_list){
        .addresses = huge_calloc(capacity + 1, sizeof *list->addresses),
        .hashes = huge_calloc(capacity + 1, sizeof *list->hashes),
    };
    return list->addresses && list->hashes ? 0 : fail_memory();
}

void chunk_list_free(struct chunk_list *list) {
    huge_free(list->addresses);
    huge_free(list->hashes);
    free(list->zero_runs);
    *list = (struct chunk_list){0};
}

void chunk_list_select(const struct chunk_list *from, const bool *chosen, struct chunk_list *to) {
    size_t count = from->count;
    to->count = 0;
    for (size_t i = 0; i < count; i++)
        if (chosen[i])
            chunk_list_add(to, from->addresses[i], from->hashes[i]);
}

int chunk_list_add_run(struct chunk_list *list, struct zero_run run) {
    TRY(array_reserve(&list->zero_runs, &list->run_capacity, list->run_count + 1, sizeof run));
    list->zero_runs[list->run_count++] = run;
    return 0;
}

int chunk_list_fold(struct chunk_list *list, size_t first) {
    size_t count = list->count;
    list->count = first;
    for (size_t i = first; i < count;) {
        uint64_t start = list->addresses[i];
        size_t zeros = 0;
        while (i + zeros < count && hash_is_of_zeros(list->hashes[i + zeros]) &&
               list->addresses[i + zeros] == start + zeros * CHUNK_SIZE)
            zeros++;
        size_t end = i + MAX(zeros, 1);
        if (zeros >= LONG_RUN_CHUNKS)
            TRY(chunk_list_add_run(list, (struct zero_run){start, start + zeros * CHUNK_SIZE}));
        for (; zeros < LONG_RUN_CHUNKS && i < end; i++)
            chunk_list_add(list, list->addresses[i], list->hashes[i]);
        i = end;
    }
    return 0;
}

bool chunk_cursor_seek(struct chunk_cursor *cursor, uint64_t address) {
    const struct chunk_list *list = cursor->list;
    while (cursor->chunk < list->count && list->addresses[cursor->chunk] < address)
        cursor->chunk++;
    return cursor->chunk < list->count && list->addresses[cursor->chunk] == address;
}

const struct hash *chunk_cursor_find(struct chunk_cursor *cursor, uint64_t address,
                                     uint64_t *ret_end) {
    static const struct hash zeros = HASH_OF_ZEROS;
    const struct chunk_list *list = cursor->list;
    *ret_end = address + CHUNK_SIZE;
    if (chunk_cursor_seek(cursor, address))
        return &list->hashes[cursor->chunk];
    while (cursor->run < list->run_count && list->zero_runs[cursor->run].end <= address)
        cursor->run++;
    if (cursor->run == list->run_count || list->zero_runs[cursor->run].start > address)
        return NULL;
    *ret_end = list->zero_runs[cursor->run].end;
    return &zeros;
}
