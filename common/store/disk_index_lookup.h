/* Follows the index's hints to older packs, and checks them against the snapshot files: it reports
 * only what a listed snapshot names, and each pack once. Safe for many threads. */
#pragma once

#include "common/store/disk_index.h"

typedef int pack_taker(void *context, const struct pack_record *record);

/* Start with the first five members, and zeros. */
struct scout {
    const struct hints *hints;
    const struct census *census; /* which may be empty */
    pack_taker *take;
    void *context;
    pthread_mutex_t lock; /* guards the rest, and is held until the packs have been taken */
    struct index seen;    /* the packs that were reported or sought */
};

void scout_free(struct scout *scout);

/* Reports all the packs of a snapshot, if there is one with that id. */
int scout_snapshot(struct scout *scout, const char *id);

/* Reports the pack that may have the chunk, and the small ones that are used beside it. */
int scout_chunk(struct scout *scout, struct hash hash);
