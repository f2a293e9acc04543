/* Which snapshots a count to keep lets go. A series is the snapshots of one tag, or the untagged
 * ones of one process. */
#pragma once

#include "common/store/store.h"

enum retention_verdict {
    RETENTION_KEPT,
    RETENTION_SURPLUS,
    RETENTION_LAST_DUMP, /* of its series: no policy drops it */
};

struct retention {
    uint64_t count; /* for each series; 0 for all. What suspends wrote is counted apart */
    /* Each process that still runs keeps this many, whatever its series has: the ranks of a job
     * share a tag, and one's snapshot is no substitute for another's. One that has ended keeps
     * those that are among the newest `floor` times `count`: its death may be what takes the
     * others' newest back. */
    uint64_t floor;
};

/* Fills in a standing for each of the snapshots, which may come in any order. Those that are not
 * listed, having no kind or being `for_dump`, are kept. One that `are_broken` marks, unless that is
 * NULL, displaces no other. */
int retention_judge(struct retention retention, const struct snapshot_info *infos,
                    const bool *are_broken, size_t count, enum retention_verdict *ret_standings);

/* Forgets the surplus of the series that `fresh` has just joined, but for what is pinned. Unless it
 * is NULL, `counts` may rule snapshots out of the series. Returns how many were forgotten. */
int retention_apply(struct store *store, struct retention retention,
                    const struct snapshot_info *fresh,
                    bool (*counts)(const struct snapshot_info *info));
