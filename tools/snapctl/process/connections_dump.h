/* TCP connections with both ends in the tree, such as those between NCCL's ranks. CRIU closes every
 * connection, so a copy gets a new pair for each, with the bytes that were yet to be read. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"
#include "tools/snapctl/process/tree.h"

/* Adds a slot for each end to the object, under its inode. The tree is frozen. */
int links_describe(const struct tree *tree, struct store_writer *writer, json_t *slots);

/* For a tree that is about to be killed. A connection that closed in the usual way would keep its
 * listener's port from a copy for a minute. */
void links_abort_on_close(const struct tree *tree, const json_t *section);
