/* A dedup, as dedup.c, dedup_check.c and dedup_tidy.c share it. Its lock is never held across I/O.
 */
#pragma once

#include <stdatomic.h>

#include "common/store/dedup.h"
#include "common/store/disk_index_lookup.h"

enum trust {
    TRUST_SUSPECT, /* must be rehashed first */
    TRUST_WHOLE,   /* as far as is known */
    TRUST_NONE,
};

struct old_pack {
    struct pack_record record;
    _Atomic enum trust trust;
    atomic_bool is_rehashed;   /* all of it, by this writer */
    atomic_bool is_wanted;     /* a chunk of it has been asked for */
    pthread_mutex_t rehashing; /* held by the one thread that rehashes it */
    uint64_t used_bytes;
};

struct dedup {
    const struct store *store;
    struct store_writer_options options;
    struct pack_refs pack_refs;
    struct disk_index disk_index;
    struct disk_index_lookup lookup;
    struct old_pack *packs; /* they never move, as one thread may add some while others use them */
    atomic_size_t pack_count;
    size_t pack_capacity;
    bool is_crowded;      /* tables are loaded as they are needed, and not all at the start */
    bool drops_sparse;    /* in dedup_need() already */
    pthread_mutex_t lock; /* guards the rest, and each pack's used_bytes */
    struct index index;
    bool keeps_whole; /* dedup_holds() has answered for the chunks in whole packs */
    size_t guess;     /* the location after the last one found */
    uint64_t promised_bytes;
    size_t undelivered;
};

/* NULL for a chunk that is unknown, or that this writer writes. */
static inline struct old_pack *pack_of(const struct dedup *dedup, const struct location *location) {
    return location && location->pack < dedup->pack_count ? &dedup->packs[location->pack] : NULL;
}

/* Less than half of it is needed, and it can be deleted once the replaced snapshot is gone. */
static inline bool goes_with_replaced(const struct dedup *dedup, const struct old_pack *old) {
    return dedup->drops_sparse && !old->record.shared &&
           pack_is_mostly_dead(&old->record.ref, old->used_bytes);
}

/* In a crowded store, loads the tables of the packs that have the chunks, as far as the disk index
 * knows them. */
int dedup_seek(struct dedup *dedup, const struct hash *hashes, size_t count);

/* The caller of the next three holds the lock. */

struct location *dedup_find_nth(struct dedup *dedup, const struct hash *hashes, size_t count,
                                size_t n);

/* `location` is the chunk's place in an older pack, or NULL. */
int dedup_promise(struct dedup *dedup, struct location *location, struct hash hash, size_t size);

/* Whether it, or its pack, must be read before it is relied on. */
bool dedup_must_check(const struct dedup *dedup, const struct location *location);

/* Does that reading: for one chunk, and on many threads for all that are known. Damage is no
 * failure, but ends the trust in that pack. */
int dedup_check_one(struct dedup *dedup, const struct location *location);
int dedup_check_known(struct dedup *dedup, const struct hash *hashes, size_t count);
