/* The files that a tree maps or holds: the metadata's "files". Those in cache and temporary folders
 * travel in the snapshot, and so do deleted ones. Of the others it keeps a digest. */
#pragma once

#include "common/store/writer.h"
#include "tools/snapctl/criu/rpc.h"
#include "tools/snapctl/process/dump.h"
#include "tools/snapctl/process/tree.h"

/* Start from {0}. */
struct files {
    struct file *items;
    size_t count, capacity;
};

void files_free(struct files *files);

/* Refuses an include that is not there. */
int files_check_includes(pid_t root, const struct dump_options *options);

/* Hashes the mapped files while the tree still runs, unless the store's last dump did. */
void files_prepare(const struct tree *tree, struct store *store);

/* Stores those that travel, and adds to what CRIU must treat as external. The tree is frozen. */
int files_dump(const struct dump_options *options, const struct tree *tree, const struct job *job,
               struct store_writer *writer, json_t *externals, json_t *metadata);

/* Refuses if a file that does not travel is missing or differs. It reads only those whose identity
 * has changed. Fills `files` with the records and what it found. */
int files_check(const json_t *metadata, struct files *files);

/* Makes the travelling files that are missing, and gives the session those that the copy holds.
 * A file that exists is never lost: it is set aside, or else the copy gets a private one. */
int files_restore(struct snapshot *snapshot, const struct files *files,
                  struct rpc_session *session);
