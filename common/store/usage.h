/* What takes a store's space, and what forgetting snapshots would free. Sizes are those of the
 * files. It takes no lasting lock, so in a busy store it is out of date at once. */
#pragma once

#include "common/store/chunk_index.h"
#include "common/store/store.h"

struct ledger_entry {
    struct snapshot_info info; /* first, for sorting. Of an unreadable one, only the id */
    bool is_unreadable, is_pinned, is_dropped;
    bool is_newer;   /* its format is, which is why it is unreadable */
    bool lacks_data; /* a pack is missing or cut short, or was written after the ledger looked */
    uint64_t file_bytes;
    uint64_t device, inode;
    size_t first_use, use_count; /* its part of the ledger's `uses` */
};

struct ledger_pack {
    uint64_t bytes;
    size_t users; /* snapshots that name it, and are not dropped */
    bool is_pinned;
};

/* Start from {0}, and free it whatever the result. */
struct ledger {
    struct ledger_entry *entries; /* oldest first */
    size_t count, capacity;
    uint64_t total_bytes;
    uint64_t needed_bytes;   /* by the snapshots that are not dropped */
    uint64_t pinned_bytes;   /* needed by those that are pinned */
    size_t unreadable_count; /* not dropped. Each of them may need any pack */
    bool is_being_written;
    bool lacks_marker; /* so nothing can be collected */

    struct ledger_pack *packs;
    size_t pack_count, pack_capacity;
    struct index by_id;
    uint32_t *uses; /* places in `packs` */
    size_t use_count, use_capacity;
};

#define AUTO_LEDGER CLEANUP(ledger_free)

int ledger_take(struct ledger *ledger, const struct store *store);
void ledger_free(struct ledger *ledger);

/* All that the snapshot needs, and what no other does. */
uint64_t ledger_bytes(const struct ledger *ledger, const struct ledger_entry *entry);
uint64_t ledger_bytes_alone(const struct ledger *ledger, const struct ledger_entry *entry);

/* Reckons as if it were forgotten, or takes that back. The store is not changed. */
void ledger_set_dropped(struct ledger *ledger, struct ledger_entry *entry, bool is_dropped);

/* What forgetting the dropped ones and then collecting would free. */
uint64_t ledger_reclaimable(const struct ledger *ledger);
