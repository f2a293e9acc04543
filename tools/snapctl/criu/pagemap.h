/* A pagemap of CRIU's image: which pages of a process or of shared memory are in its file. */
#pragma once

#include "common/base/chunk.h"
#include "common/base/util.h"

struct page_run {
    uint64_t address, size;
    uint64_t offset; /* in the pages file */
    uint8_t *flags;  /* in the pagemap's own bytes */
};

/* CHUNK_SIZE bytes of address space, aligned, with at least one page in them. */
struct window {
    uint64_t address;
    size_t first_run;
};

/* Start from {0}, give it `bytes`, which it then owns, and free it whatever the result. */
struct page_map {
    void *bytes;
    size_t size, head_size;          /* the head alone is a map with no pages */
    uint64_t file_number, file_size; /* of the pages file */
    struct page_run *runs;           /* by address, as are the windows */
    size_t run_count, run_capacity;
    struct window *windows;
    size_t window_count, window_capacity;
};

int page_map_parse(struct page_map *map);
void page_map_free(struct page_map *map);

/* Steps through the parts of the runs that lie in a range of windows. */
struct page_walk {
    const struct page_run *next, *last;
    uint64_t start, end;
};

struct page_walk page_walk(const struct page_map *map, size_t first_window, size_t count);
bool page_walk_next(struct page_walk *walk, struct page_run *ret_part);

/* Whether `criu restore --lazy-pages` passes over it. */
bool page_run_is_lazy(const struct page_run *run);

/* Changes the pagemap's bytes, so that CRIU restores the whole run itself. */
void page_run_make_eager(const struct page_run *run);

/* Changes the pagemap's bytes and the offsets, so that the pages file holds only the eager runs. */
void page_map_omit_lazy(struct page_map *map);
