/* What takes a store's space, and what forgetting snapshots would free. Sizes are those of the
 * files. It takes no lasting lock, so in a busy store it is out of date at once. */
#pragma once

#include "common/store/lineage.h"
#include "common/store/names.h"
#include "common/store/pack.h"

struct usage_entry {
    struct snapshot_info info; /* first, for sorting. Of an unreadable one, only the id */
    struct lineage lineage;
    enum naming naming;
    bool is_unreadable, is_pinned, is_dropped;
    bool is_running;   /* its process is */
    bool is_stray;     /* see manifest_is_stray() */
    bool is_last_dump; /* see retention_find_last_dumps() */
    bool is_newer;     /* its format is, which is why it is unreadable */
    bool lacks_data;   /* a pack is missing or cut short, or was written after packs/ was read */
    uint64_t file_bytes;
    uint64_t device, inode;
    size_t first_use, use_count; /* its part of `uses` in struct usage */
};

enum pack_health {
    PACK_UNCHECKED,
    PACK_SEEMS_WHOLE,
    PACK_WHOLE,
    PACK_DAMAGED,
};

struct usage_pack {
    struct pack_ref ref; /* only the id, unless a readable snapshot names it */
    enum pack_health health;
    size_t namers; /* snapshots that name it */
    uint64_t bytes;
    size_t users; /* those of them that are not dropped */
    bool is_pinned;
};

/* Start from {0}, and free it whatever the result. */
struct usage {
    struct usage_entry *entries; /* oldest first */
    size_t count, capacity;
    uint64_t total_bytes;
    uint64_t needed_bytes; /* by the snapshots that are not dropped */
    uint64_t pinned_bytes; /* needed by those that are pinned */
    bool is_being_written;
    bool lacks_marker; /* so gc can delete nothing */

    bool (*gives_up)(void); /* asked before each pack is checked; or NULL */
    const struct store *store;
    struct usage_pack *packs;
    size_t pack_count, pack_capacity;
    struct index by_id, snapshots_seen;
    uint32_t *uses; /* places in `packs` */
    size_t use_count, use_capacity;
};

#define AUTO_USAGE CLEANUP(usage_free)

/* An unreadable snapshot is taken to name every pack that is older. */
int usage_read(struct usage *usage, const struct store *store);
void usage_free(struct usage *usage);

static inline bool usage_is_listed(const struct usage_entry *entry) {
    return !entry->is_unreadable && !entry->info.for_dump;
}

static inline struct usage_pack *usage_pack_of(const struct usage *usage,
                                               const struct usage_entry *entry, size_t number) {
    return &usage->packs[usage->uses[entry->first_use + number]];
}

/* These two return 1, 0 or a shortage. The first reads the packs' tables, and the chunks only of
 * suspect ones. The second reads all, except the packs that a fresh snapshot has just written. */
int usage_seems_whole(struct usage *usage, const struct usage_entry *entry);
int usage_is_whole(struct usage *usage, const struct usage_entry *entry, bool is_fresh);

/* All that the snapshot needs, and what no other does. */
uint64_t usage_bytes(const struct usage *usage, const struct usage_entry *entry);
uint64_t usage_bytes_alone(const struct usage *usage, const struct usage_entry *entry);

/* Reckons as if it were forgotten, or takes that back. The store is not changed. */
void usage_set_dropped(struct usage *usage, struct usage_entry *entry, bool is_dropped);

/* What forgetting the dropped ones and then a gc would free. */
uint64_t usage_reclaimable(const struct usage *usage);
