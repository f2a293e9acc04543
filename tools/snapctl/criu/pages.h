/* The pages of a process, or of shared memory, in the store. Each window is a chunk, with zeros for
 * the pages that it lacks, so a page that comes or goes shifts no other. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"
#include "tools/snapctl/criu/pagemap.h"

#define AUTO_PAGES CLEANUP(pages_free)

/* Start from {0}, and free it whatever the result. */
struct pages {
    struct page_map map;
    struct hash *hashes; /* of each window */
};

void pages_free(struct pages *pages);

/* Stores the pages file of a parsed map. */
int pages_save(struct pages *pages, int fd, struct store_writer *writer, struct blob *ret_windows);

/* Leaves to CRIU the pages that several processes have in common, since only a fork can share them
 * again. The page server would give each process its own copy. */
int pages_keep_shared(struct pages *all, size_t count);

/* From an item of the image's "memories". */
int pages_load(struct snapshot *snapshot, const json_t *memory, struct pages *pages);

enum page_choice {
    PAGES_ALL,
    PAGES_EAGER,
    PAGES_LAZY,
};

struct page_sink {
    enum page_choice choice;
    int (*put)(void *context, const struct page_run *part, const void *bytes);
    void *context;
};

/* Reads and rehashes the chosen pages, and gives them to the sink from many threads. Passes over
 * windows of zeros. */
int pages_copy_out(struct snapshot *snapshot, const struct pages *pages,
                   const struct page_sink *sink);
