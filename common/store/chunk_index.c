#include "common/store/chunk_index.h"

#include "common/base/failure.h"
#include "common/base/huge_pages.h"
#include "common/base/util.h"

#define LOCATIONS_MAX ((size_t)1 << 31)

/* The slot that holds the hash, or the free one where it belongs. */
static uint32_t *slot_of(const struct index *index, struct hash hash) {
    for (size_t place = hash.low;; place++) {
        uint32_t *slot = &index->slots[place & (index->slot_count - 1)];
        if (!*slot || hash_equal(index->locations[*slot - 1].hash, hash))
            return slot;
    }
}

static int reserve_locations(struct index *index, size_t count) {
    if (count <= index->capacity)
        return 0;
    size_t capacity = MAX(count, 2 * index->capacity);
    struct location *locations = huge_calloc(capacity, sizeof *locations);
    if (!locations)
        return fail_memory();
    if (index->count)
        memcpy(locations, index->locations, index->count * sizeof *locations);
    huge_free(index->locations);
    index->locations = locations;
    index->capacity = capacity;
    return 0;
}

int index_reserve(struct index *index, size_t more) {
    if (more > LOCATIONS_MAX - index->count)
        return fail(OUTCOME_REFUSED, "the store is over its limit of %zu chunks", LOCATIONS_MAX);
    size_t count = index->count + more;
    TRY(reserve_locations(index, count));
    if (count * 2 <= index->slot_count)
        return 0;

    size_t slot_count = 64;
    while (slot_count < count * 2)
        slot_count *= 2;
    uint32_t *slots = huge_calloc(slot_count, sizeof *slots);
    if (!slots)
        return fail_memory();
    huge_free(index->slots);
    index->slots = slots;
    index->slot_count = slot_count;
    for (size_t i = 0; i < index->count; i++)
        *slot_of(index, index->locations[i].hash) = (uint32_t)i + 1;
    return 0;
}

struct location *index_add(struct index *index, const struct location *location) {
    uint32_t *slot = slot_of(index, location->hash);
    if (!*slot) {
        index->locations[index->count++] = *location;
        *slot = (uint32_t)index->count;
    }
    return &index->locations[*slot - 1];
}

struct location *index_find(const struct index *index, struct hash hash) {
    uint32_t number = index->slots ? *slot_of(index, hash) : 0;
    return number ? &index->locations[number - 1] : NULL;
}

void index_free(struct index *index) {
    huge_free(index->locations);
    huge_free(index->slots);
    *index = (struct index){0};
}
