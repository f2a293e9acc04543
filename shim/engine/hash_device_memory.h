/* Finds what the arena's regions hold. The gate is closed, and the workspaces are open. */
#pragma once

#include "shim/engine/workspaces.h"

/* Zeroes what lies between allocations, and sets the size of each region's content. */
int regions_trim(void);

/* Lists the chunks of those contents by address, with long runs of zeros folded. */
int regions_hash(struct watch *watch, struct chunk_list *ret_chunks);
