/* Free ranges of addresses. Neighbours merge, and a fit is found without walking them all. Not
 * thread-safe. Start from {0}, with `boundary` set if wanted. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define FREE_RANGE_BINS 512

struct free_ranges {
    uint64_t boundary; /* if not 0, ranges never merge across a multiple of this */
    struct free_range *by_start, *by_end;
    struct free_range *bins[FREE_RANGE_BINS];
};

/* With no memory to note the range, it is never handed out again. */
void free_ranges_give(struct free_ranges *ranges, uint64_t start, uint64_t size);

/* Returns the start of a range of this size, or 0. */
uint64_t free_ranges_take(struct free_ranges *ranges, uint64_t size);

/* Takes exactly this range if it is one whole free range. */
bool free_ranges_take_whole(struct free_ranges *ranges, uint64_t start, uint64_t size);
