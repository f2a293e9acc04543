/* Which snapshots a count to keep lets go. A series is the snapshots of one tag, or the untagged
 * ones of one process and its copies. None goes unless a whole one can take its place. */
#pragma once

#include "common/store/usage.h"

struct retention {
    uint64_t count; /* for each series; 0 for all. What suspends wrote is counted apart */
    /* A process keeps its last two, since the failure of another of its job may yet take its newest
     * back. One that has ended does so while they are among the newest twice `count`. */
    bool keeps_two;
    const char *fresh;      /* if one has just been written, its id: only its series is judged */
    bool (*gives_up)(void); /* as in struct usage, for retention_apply() */
};

/* Marks the surplus as dropped: not what names keep, nor without `fresh` what is pinned. */
int retention_choose(struct usage *usage, struct retention retention);

/* Sets is_last_dump for each dump whose place no other can take. */
int retention_find_last_dumps(struct usage *usage);

/* Forgets the surplus that is neither pinned nor kept by a name. Returns how many that was. */
int retention_apply(struct store *store, struct retention retention);
