/* Decides when cuFile is worth using: it loads a slice each way, and the faster way does the rest.
 */
#pragma once

#include <stdatomic.h>

#include "common/store/snapshot.h"

#define RACE_SLICE_CHUNKS ((size_t)4096)
#define RACE_CHUNKS_MIN (8 * RACE_SLICE_CHUNKS) /* fewer are loaded before cuFile has opened */

#define RACE_UNFINISHED UINT64_MAX

enum choice {
    CHOICE_ORDINARY,
    CHOICE_RACE,
    CHOICE_CUFILE,
};

enum choice race_choose(enum reading reading, bool has_module, bool is_cold, size_t chunk_count);

enum entry {
    ENTRY_OPENING,
    ENTRY_READY,
    ENTRY_WITHDRAWN,
};

struct race {
    size_t count;             /* of chunks: at least RACE_CHUNKS_MIN */
    _Atomic enum entry entry; /* cuFile's, which another thread opens meanwhile */
    /* Gives the time that it took, or RACE_UNFINISHED if cuFile left some out. */
    int (*load)(void *context, bool by_cufile, size_t first, size_t count, uint64_t *ret_ns);
    void *context;
};

/* Has each chunk loaded once. */
int race_run(struct race *race, bool *ret_cufile_won);
