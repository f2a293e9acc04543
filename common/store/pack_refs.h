/* What the snapshot files say of the packs. A pack that none of them names is garbage, or a live
 * writer's own; either way, nobody else may rely on it. */
#pragma once

#include "common/store/pack.h"

struct pack_record {
    struct pack_ref ref;
    bool trusted; /* it was synced, or known to be whole earlier in this boot */
    bool shared;  /* a snapshot other than the replaced one names it */
    uint64_t snapshot_id, snapshot_ns; /* of the newest that names it, a trusted one if any */
};

/* Start from {0}. */
struct pack_refs {
    struct pack_record *records;
    size_t count, capacity;
    struct index by_id;
    size_t snapshot_count;
    uint64_t newest_ns;
    bool any_durable;
    uint64_t unreadable_ns; /* the latest manifest_written_ns() of an unreadable snapshot, or 0 */
};

#define AUTO_PACK_REFS CLEANUP(pack_refs_free)

/* `replaced` may be NULL. */
int pack_refs_read(struct pack_refs *refs, const struct store *store, const char *replaced);

/* NULL if no snapshot names the pack. */
const struct pack_record *pack_refs_find(const struct pack_refs *refs, uint64_t pack_id);

void pack_refs_free(struct pack_refs *refs);
