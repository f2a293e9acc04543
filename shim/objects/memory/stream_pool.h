/* Stream-ordered pools. The driver's own would choose addresses that no replay could have again, so
 * their blocks come from the arena. The driver's pool still exists: it keeps the settings, and
 * serves stream captures. */
#pragma once

#include "shim/objects/object.h"

/* Takes a block that the program has freed. Work that is queued on `stream`, a real handle, may
 * still use it; pass NULL if none does. */
CUresult pool_take_back(struct object *block, const CUstream *stream);

/* Frees every block that is kept for reuse, waiting for the work that may still use it. */
void pools_drain(void);

/* For when a context has ended, and its events with it. */
void pools_end_context(CUcontext real);

int pool_tear_down(struct object *pool);

/* Whether it is a pool whose blocks come from the arena, and has this POOL_ flag. */
bool pool_is(CUmemoryPool pool, uint64_t flag);

/* Makes an empty pool in place of another process's, whose blocks are opened as IPC handles are. */
CUresult pool_create_imported(CUmemoryPool *ret_pool);
