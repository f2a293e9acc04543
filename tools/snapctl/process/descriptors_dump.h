/* The descriptors that lead out of a tree: its standard streams, its logs, its connections to local
 * services, the library's own, and the GPU devices that a forked worker has inherited. A copy gets
 * new ones, each in a numbered slot, and so it does for those of connections_dump.h. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"
#include "tools/snapctl/process/tree.h"

/* Whether the descriptor is one of those, and its file's contents are of no matter to a copy. */
bool streams_claim(const struct tree *tree, const struct job *job, const struct file_ref *file_ref);

/* Whether it is an output, which a copy opens again by its path, and which may have grown. */
bool streams_reopen(const struct file_ref *file_ref);

/* Adds what CRIU must treat as external to the array. The tree is frozen. */
void streams_list_externals(const struct tree *tree, const struct job *job, json_t *externals);

/* Points them at slots in the finished image, and gives the dossier's "streams", which describes
 * each slot. The tree is still frozen. */
int streams_rewire(const struct tree *tree, const struct job *job, struct store_writer *writer,
                   int folder, json_t **ret_section);
