/* Host memory that the GPU can reach. The driver's own would vanish with the context, so we hand
 * out our own pages and register them, as the program may do with its own. */
#pragma once

#include "shim/objects/object.h"

/* Copies the record of the small pinned block that holds the address, if there is one. The driver
 * may know it only as a part of a longer registration. */
bool pinned_find_small(uint64_t address, struct record *ret_block);
