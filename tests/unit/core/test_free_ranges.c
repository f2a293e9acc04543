#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "shim/objects/memory/free_ranges.h"

#define START 4096
#define SIZE 4096

Test(free_ranges, ranges_do_not_merge_across_a_boundary) {
    static struct free_ranges free_ranges = {.boundary = 1024};
    free_ranges_give(&free_ranges, 1024, 1024);
    free_ranges_give(&free_ranges, 2048, 512);
    free_ranges_give(&free_ranges, 2560, 512);
    cr_assert_eq(free_ranges_take(&free_ranges, 1025), 0);
    cr_assert_not(free_ranges_take_whole(&free_ranges, 2048, 512));
    cr_assert(free_ranges_take_whole(&free_ranges, 2048, 1024));
    cr_assert_eq(free_ranges_take(&free_ranges, 1024), 1024);
    cr_assert_eq(free_ranges_take(&free_ranges, 1), 0);
}

Test(free_ranges, random_use_never_overlaps_and_merges_back_into_one) {
    static struct free_ranges free_ranges;
    static char taken[SIZE];
    struct {
        uint64_t start, size;
    } blocks[64] = {0};
    unsigned seed = 1, successes = 0;
    free_ranges_give(&free_ranges, START, SIZE);

    for (int step = 0; step < 20000 + 64; step++) {
        bool ending = step >= 20000;
        int i = ending ? step - 20000 : rand_r(&seed) % 64;
        if (blocks[i].start) {
            memset(taken + blocks[i].start - START, 0, blocks[i].size);
            free_ranges_give(&free_ranges, blocks[i].start, blocks[i].size);
            blocks[i].start = 0;
        } else if (!ending) {
            blocks[i].size = 1 + rand_r(&seed) % 200;
            blocks[i].start = free_ranges_take(&free_ranges, blocks[i].size);
            if (!blocks[i].start)
                continue;
            cr_assert(blocks[i].start >= START && blocks[i].start + blocks[i].size <= START + SIZE);
            cr_assert_null(memchr(taken + blocks[i].start - START, 1, blocks[i].size));
            memset(taken + blocks[i].start - START, 1, blocks[i].size);
            successes++;
        }
    }
    cr_assert_gt(successes, 8000);
    cr_assert(free_ranges_take_whole(&free_ranges, START, SIZE));
}
