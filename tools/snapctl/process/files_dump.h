/* Lists the files that a tree maps or holds, for process/files_restore.h. Those in cache and
 * temporary folders travel in the snapshot, and so do deleted ones; of the others it keeps a
 * digest. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"
#include "tools/snapctl/process/tree.h"

/* Hashes the mapped files while the tree still runs, but for those that the store's last dump
 * hashed. Gives an object that maps identities to digests. */
json_t *inventory_prepare(const struct tree *tree, struct store *store);

struct inventory {
    const struct tree *tree; /* frozen */
    const struct job *job;
    const char *const *includes; /* absolute, as the tree sees them */
    size_t include_count;
    const json_t *digests;
    struct store_writer *writer;
    bool runs_on;
};

/* Refuses an include that is not there. */
int inventory_check_includes(pid_t root, const char *const *includes, size_t count);

/* Stores what travels, gives the dossier's "files", and adds to what CRIU must treat as external.
 */
int inventory_take(const struct inventory *inventory, json_t *externals, json_t **ret_section);
