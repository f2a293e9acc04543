/* Follows the disk index's entries to older packs, and checks them against the snapshot files: it
 * reports only what a listed snapshot names, and each pack once. Safe for many threads. */
#pragma once

#include "common/store/disk_index.h"

typedef int pack_taker(void *context, const struct pack_record *record);

/* Start with the first five members, and zeros. */
struct disk_index_lookup {
    const struct disk_index *disk_index;
    const struct pack_refs *pack_refs; /* which may be empty */
    pack_taker *take;
    void *context;
    pthread_mutex_t lock; /* guards the rest, and is held until the packs have been taken */
    struct index seen;    /* the packs that were reported or sought */
};

void disk_index_lookup_free(struct disk_index_lookup *lookup);

/* Reports all the packs of a snapshot, if there is one with that id. */
int disk_index_lookup_snapshot(struct disk_index_lookup *lookup, const char *id);

/* Reports the pack that may have the chunk, and the small ones that are used beside it. */
int disk_index_lookup_chunk(struct disk_index_lookup *lookup, struct hash hash);
