/* Which process made a snapshot, and whether it still runs. A pid cannot tell: containers repeat
 * it, and so does every copy of a dump. */
#pragma once

#include "common/store/store.h"

#define LINEAGE_DEPTH 16

struct generation {
    uint64_t process; /* random, and below 2^62 */
    uint64_t dumps;   /* how many it had begun */
};

/* As it is stored. All zeros if it is unknown. */
struct lineage {
    uint64_t first_process, started_ns; /* of the one that was started, and not restored */
    /* The process, the one that it is a copy of as that was at the dump, and so on. */
    struct generation generations[LINEAGE_DEPTH];
    uint64_t tree; /* of a dump: names the process at its root, which may outlast its members */
};

static inline bool lineage_is_known(const struct lineage *lineage) {
    return lineage->first_process != 0;
}

/* Gives it a new process: the first, or a copy of the one that it has. */
void lineage_extend(struct lineage *lineage);

/* A process shows that it runs by a lock on its store's folder, and that its latest dump is under
 * way by another. Both last as long as this open file. Returns whether it has them. */
bool lineage_lock(const struct lineage *lineage, int folder, bool for_dump);

/* Only locks on this host are seen. */
bool lineage_is_locked(const struct lineage *lineage, const struct store *store, bool for_dump);
