/* Host memory that the GPU can reach. The driver's own would vanish with the context, so we hand
 * out our own pages and register them, as the program may do with its own. */
#pragma once

#include "shim/objects/object.h"

/* Copies the record of the small pinned block that holds the address, if there is one. The driver
 * may know it only as a part of a longer registration. */
bool pinned_find_small(uint64_t address, struct record *ret_block);

/* Whether the GPU reaches registered pages by their host address. They serve only then. */
bool pinned_has_one_address(const struct object *context);

/* Whether a registration of pages that are not ours starts there. */
bool pinned_is_registered(uint64_t address);
