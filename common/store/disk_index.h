/* The index of a crowded store, which spares a writer from reading all of it. It only says where to
 * look: whatever it holds, a writer relies on nothing that it has not then read in a snapshot file
 * and in a pack's table. So it has no lock, is never synced, and its failures fail nothing. */
#pragma once

#include "common/store/manifest.h"
#include "common/store/pack_refs.h"

#define HINTS_NAME "gpusnap-index"

/* As it is stored. */
struct hints_header {
    char magic[8];
    uint64_t stamp_s; /* the mtime of snapshots/, as long as the index knows all that is there */
    uint64_t collected_ns;           /* 0 if a snapshot may have been forgotten since */
    uint64_t newest_ns, any_durable; /* as in a census */
    struct hash boot;                /* in another, other snapshots may be the ones that vouch */
    struct hash checksum;
};

/* Start from HINTS_CLOSED. */
struct hints {
    const struct store *store;
    int fd;
    uint64_t bucket_count;
    struct hints_header header;
};

#define HINTS_CLOSED ((struct hints){.fd = -1})
#define AUTO_HINTS CLEANUP(hints_close)

/* For a writer that holds the store's lock. Takes the census unless the index can stand in for it,
 * and makes or mends the index. Leaves that closed if the store is small, or it cannot be had. */
int hints_start(struct hints *hints, const struct store *store, const char *replaced,
                struct census *census);
void hints_close(struct hints *hints);

static inline bool hints_are_open(const struct hints *hints) {
    return hints->fd >= 0;
}

/* The index has these chunks, and those at either end of each pack. */
static inline bool hash_is_landmark(struct hash hash) {
    return hash.high % 64 == 0;
}

/* Each gives an id, or 0. Safe for many threads. */
uint64_t hints_pack_of(const struct hints *hints, struct hash hash);
uint64_t hints_snapshot_of(const struct hints *hints, uint64_t pack_id);

/* Announces many look-ups, which must not each wait for the disk. */
void hints_prefetch(const struct hints *hints);

/* Whether the index is open, and knows every snapshot. */
bool hints_are_current(struct hints *hints);

/* Adds a snapshot that has just been listed, whose first packs are its own. */
void hints_add(struct hints *hints, const struct manifest *manifest, size_t own_count,
               bool were_current);

/* Whether the store is crowded, was collected within a minute, and has forgotten nothing since. */
bool hints_spare_collection(const struct store *store);

/* The collector's census, which also brings an existing index up to date. */
int hints_take_census(struct census *census, const struct store *store);
