#include "common/gpu/chunk_list.h"

#include "common/base/failure.h"
#include "common/base/huge_pages.h"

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
    *list = (struct chunk_list){0};
}

void chunk_list_select(const struct chunk_list *from, const bool *chosen, struct chunk_list *to) {
    size_t count = from->count;
    to->count = 0;
    for (size_t i = 0; i < count; i++)
        if (chosen[i])
            chunk_list_add(to, from->addresses[i], from->hashes[i]);
}
