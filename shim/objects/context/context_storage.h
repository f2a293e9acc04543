/* Each CUDA runtime keeps its state for a context in the driver, through a private table, with a
 * destructor that a reset runs. Threads parked inside calls are still using that state, so a
 * suspend withholds the destructors, and a replay stores the values again. */
#pragma once

#include "shim/core/passthrough_wrappers.h"
#include "shim/objects/object.h"

opaque_handler context_storage_put;    /* (context, key, value, destructor) */
opaque_handler context_storage_delete; /* (context, key) */

/* The third entry is called before every launch, so it has an ordinary wrapper. */
void *context_storage_wrap_get(void *real);

void context_storage_withhold(bool withhold);

int context_storage_replay(struct object *context);
