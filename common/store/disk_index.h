/* The index of a crowded store, which saves a writer from reading all of it. It only says where to
 * look: whatever it holds, a writer relies on nothing that it has not then read in a snapshot file
 * and in a pack's table. So it has no lock, is never synced, and its failures fail nothing. */
#pragma once

#include "common/store/manifest.h"
#include "common/store/pack_refs.h"

#define DISK_INDEX_NAME "gpusnap-index"

/* As it is stored. */
struct disk_index_header {
    char magic[8];
    uint64_t stamp_s;    /* the mtime of snapshots/, as long as the index knows all that is there */
    uint64_t last_gc_ns; /* 0 if a snapshot may have been forgotten since */
    uint64_t newest_ns, any_durable; /* as in struct pack_refs */
    struct hash boot;                /* in another, other snapshots may be the trusted ones */
    struct hash checksum;
};

/* Start from DISK_INDEX_CLOSED. */
struct disk_index {
    const struct store *store;
    int fd;
    uint64_t bucket_count;
    struct disk_index_header header;
};

#define DISK_INDEX_CLOSED ((struct disk_index){.fd = -1})
#define AUTO_DISK_INDEX CLEANUP(disk_index_close)

/* For a writer that holds the store's lock. Reads the pack references unless the index can stand in
 * for them, and makes or updates the index. Leaves that closed if the store is small, or it cannot
 * be had. */
int disk_index_start(struct disk_index *index, const struct store *store, const char *replaced,
                     struct pack_refs *pack_refs);
void disk_index_close(struct disk_index *index);

static inline bool disk_index_is_open(const struct disk_index *index) {
    return index->fd >= 0;
}

/* The index has these chunks, and those at either end of each pack. */
static inline bool hash_is_sampled(struct hash hash) {
    return hash.high % 64 == 0;
}

/* Each gives an id, or 0. Safe for many threads. */
uint64_t disk_index_pack_of(const struct disk_index *index, struct hash hash);
uint64_t disk_index_snapshot_of(const struct disk_index *index, uint64_t pack_id);

/* Announces many look-ups, which must not each wait for the disk. */
void disk_index_prefetch(const struct disk_index *index);

/* Whether the index is open, and knows every snapshot. */
bool disk_index_is_current(struct disk_index *index);

/* Adds a snapshot that has just been listed, whose first packs are its own. */
void disk_index_add(struct disk_index *index, const struct manifest *manifest, size_t own_count,
                    bool was_current);

/* Whether the store is crowded, had a gc within a minute, and has forgotten nothing since. */
bool disk_index_lets_gc_skip(const struct store *store);

/* Reads the pack references for gc, and also brings an existing index up to date. */
int disk_index_read_pack_refs(struct pack_refs *pack_refs, const struct store *store);
