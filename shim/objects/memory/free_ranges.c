#include "shim/objects/memory/free_ranges.h"

#include <stdlib.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>
#include <utlist.h>

struct extent {
    uint64_t start, end;
    UT_hash_handle in_starts, in_ends;
    struct extent *prev, *next;
};

/* Eight bins for each power of two. */
static unsigned bin_of(uint64_t size) {
    unsigned power = 63 - (unsigned)__builtin_clzll(size);
    return power < 3 ? (unsigned)size : power * 8 + (unsigned)(size >> (power - 3) & 7);
}

static struct extent *starting_at(const struct free_ranges *free_ranges, uint64_t start) {
    struct extent *extent = NULL;
    HASH_FIND(in_starts, free_ranges->by_start, &start, sizeof start, extent);
    return extent;
}

static struct extent *ending_at(const struct free_ranges *free_ranges, uint64_t end) {
    struct extent *extent = NULL;
    HASH_FIND(in_ends, free_ranges->by_end, &end, sizeof end, extent);
    return extent;
}

static void drop(struct free_ranges *free_ranges, struct extent *extent) {
    if (extent->in_starts.tbl)
        HASH_DELETE(in_starts, free_ranges->by_start, extent);
    if (extent->in_ends.tbl)
        HASH_DELETE(in_ends, free_ranges->by_end, extent);
    DL_DELETE(free_ranges->bins[bin_of(extent->end - extent->start)], extent);
    free(extent);
}

static void insert(struct free_ranges *free_ranges, uint64_t start, uint64_t end) {
    struct extent *extent = start < end ? calloc(1, sizeof *extent) : NULL;
    if (!extent)
        return;
    extent->start = start;
    extent->end = end;
    HASH_ADD(in_starts, free_ranges->by_start, start, sizeof start, extent);
    HASH_ADD(in_ends, free_ranges->by_end, end, sizeof end, extent);
    DL_PREPEND(free_ranges->bins[bin_of(end - start)], extent);
}

static bool may_merge_at(const struct free_ranges *free_ranges, uint64_t address) {
    return !free_ranges->boundary || address % free_ranges->boundary != 0;
}

void free_ranges_give(struct free_ranges *free_ranges, uint64_t start, uint64_t size) {
    uint64_t end = start + size;
    if (size == 0)
        return;
    struct extent *before = may_merge_at(free_ranges, start) ? ending_at(free_ranges, start) : NULL;
    struct extent *after = may_merge_at(free_ranges, end) ? starting_at(free_ranges, end) : NULL;
    if (before) {
        start = before->start;
        drop(free_ranges, before);
    }
    if (after) {
        end = after->end;
        drop(free_ranges, after);
    }
    insert(free_ranges, start, end);
}

uint64_t free_ranges_take(struct free_ranges *free_ranges, uint64_t size) {
    /* Any range in a higher bin fits. In its own bin, only the first few are worth a look. */
    const unsigned looks_max = 8;
    for (unsigned bin = bin_of(size); bin < EXTENT_BINS; bin++) {
        struct extent *extent = free_ranges->bins[bin];
        for (unsigned looks = 0; extent && looks < looks_max; looks++, extent = extent->next) {
            uint64_t start = extent->start, end = extent->end;
            if (end - start >= size) {
                drop(free_ranges, extent);
                insert(free_ranges, start + size, end);
                return start;
            }
        }
    }
    return 0;
}

bool free_ranges_take_whole(struct free_ranges *free_ranges, uint64_t start, uint64_t size) {
    struct extent *extent = starting_at(free_ranges, start);
    if (!extent || extent->end != start + size)
        return false;
    drop(free_ranges, extent);
    return true;
}
