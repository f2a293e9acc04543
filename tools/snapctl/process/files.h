/* The files that a tree maps, holds or watches: the metadata's "files". Those that it writes travel
 * in the snapshot, as do deleted ones and those in cache and temporary folders. Of the others it
 * keeps a digest. */
#pragma once

#include "tools/snapctl/criu/rpc.h"
#include "tools/snapctl/process/dump.h"
#include "tools/snapctl/process/file_record.h"

/* Refuses an include that is not there. */
int files_check_includes(pid_t root, const struct dump_options *options);

/* Hashes the mapped files while the tree still runs, unless the store's last dump did. */
void files_prepare(const struct tree *tree, struct store *store);

/* Stores those that travel, and adds to what CRIU must treat as external. The tree is frozen, and
 * its locks are in the metadata. */
int files_dump(const struct dump_options *options, const struct tree *tree, const struct job *job,
               struct store_writer *writer, json_t *externals, json_t *metadata);

/* Afterwards, adds one that it watches. Refuses if the path is NULL. */
int files_dump_watched(const struct process *root, const char *path, json_t *metadata);

/* Names each file that does not travel and is missing or differs, and each lock that is taken. It
 * reads only those whose identity has changed. Fills `files` with the records and what it found.
 * Fails if a record is damaged. */
int files_check(const json_t *metadata, bool is_new_instance, struct files *files,
                struct causes *causes);

/* Whether a restore would write or move none of the user's files. */
bool files_are_in_place(const struct files *files);

/* Makes the travelling files that are missing or unfit. What is in their way is set aside. */
int files_put_back(struct snapshot *snapshot, struct files *files, bool is_new_instance);

/* Gives the session those that the copy holds, or stand-ins for them. */
int files_restore(struct snapshot *snapshot, const struct files *files, struct rpc_session *session,
                  int image_folder);
