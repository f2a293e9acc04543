#include "shim/objects/memory/free_ranges.h"

#include <stdlib.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>
#include <utlist.h>

struct free_range {
    uint64_t start, end;
    UT_hash_handle in_starts, in_ends;
    struct free_range *prev, *next;
};

/* Eight bins for each power of two. */
static unsigned bin_of(uint64_t size) {
    unsigned power = 63 - (unsigned)__builtin_clzll(size);
    return power < 3 ? (unsigned)size : power * 8 + (unsigned)(size >> (power - 3) & 7);
}

static struct free_range *starting_at(const struct free_ranges *ranges, uint64_t start) {
    struct free_range *range = NULL;
    HASH_FIND(in_starts, ranges->by_start, &start, sizeof start, range);
    return range;
}

static struct free_range *ending_at(const struct free_ranges *ranges, uint64_t end) {
    struct free_range *range = NULL;
    HASH_FIND(in_ends, ranges->by_end, &end, sizeof end, range);
    return range;
}

static void drop(struct free_ranges *ranges, struct free_range *range) {
    if (range->in_starts.tbl)
        HASH_DELETE(in_starts, ranges->by_start, range);
    if (range->in_ends.tbl)
        HASH_DELETE(in_ends, ranges->by_end, range);
    DL_DELETE(ranges->bins[bin_of(range->end - range->start)], range);
    free(range);
}

static void insert(struct free_ranges *ranges, uint64_t start, uint64_t end) {
    struct free_range *range = start < end ? calloc(1, sizeof *range) : NULL;
    if (!range)
        return;
    range->start = start;
    range->end = end;
    HASH_ADD(in_starts, ranges->by_start, start, sizeof start, range);
    HASH_ADD(in_ends, ranges->by_end, end, sizeof end, range);
    DL_PREPEND(ranges->bins[bin_of(end - start)], range);
}

static bool may_merge_at(const struct free_ranges *ranges, uint64_t address) {
    return !ranges->boundary || address % ranges->boundary != 0;
}

void free_ranges_give(struct free_ranges *ranges, uint64_t start, uint64_t size) {
    uint64_t end = start + size;
    if (size == 0)
        return;
    struct free_range *before = may_merge_at(ranges, start) ? ending_at(ranges, start) : NULL;
    struct free_range *after = may_merge_at(ranges, end) ? starting_at(ranges, end) : NULL;
    if (before) {
        start = before->start;
        drop(ranges, before);
    }
    if (after) {
        end = after->end;
        drop(ranges, after);
    }
    insert(ranges, start, end);
}

uint64_t free_ranges_take(struct free_ranges *ranges, uint64_t size) {
    /* Any range in a higher bin fits. In its own bin, only the first few are worth a look. */
    const unsigned looks_max = 8;
    for (unsigned bin = bin_of(size); bin < FREE_RANGE_BINS; bin++) {
        struct free_range *range = ranges->bins[bin];
        for (unsigned looks = 0; range && looks < looks_max; looks++, range = range->next) {
            uint64_t start = range->start, end = range->end;
            if (end - start >= size) {
                drop(ranges, range);
                insert(ranges, start + size, end);
                return start;
            }
        }
    }
    return 0;
}

bool free_ranges_take_whole(struct free_ranges *ranges, uint64_t start, uint64_t size) {
    struct free_range *range = starting_at(ranges, start);
    if (!range || range->end != start + size)
        return false;
    drop(ranges, range);
    return true;
}
