/* The files that a tree maps or holds. Those in cache and temporary folders travel in the snapshot;
 * of the others it keeps a hash. Paths are as the tree sees them. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"
#include "tools/snapctl/live/process.h"

struct files;

/* Starts hashing in the background, while the tree still runs. It skips what the store's earlier
 * dumps have hashed. `includes` are the absolute paths of --include. */
int files_begin(const struct process_list *tree, struct store *store, const char *const *includes,
                size_t include_count, struct files **ret_files);

/* With the tree frozen: catches up, stores what travels, and gives the dossier's "files". */
int files_finish(struct files *files, const struct process_list *tree, struct store_writer *writer,
                 json_t **ret_section);

void files_free(struct files **files);

/* Refuses if a file that does not travel is missing or differs. Changes nothing, and reads only the
 * files whose size, times or inode have changed. */
int files_check(const json_t *section);

/* Puts back the travelling files that are missing or differ. Safe beside other restores, and beside
 * running copies. */
int files_place(struct snapshot *snapshot, const json_t *section);
