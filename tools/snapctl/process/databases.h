/* SQLite's databases. Between transactions a connection expects other processes to change its file,
 * so a copy takes the database as it now is, with every row that has been committed since the dump.
 * Inside a transaction it does not, and the database goes back to the dump, with its journal. */
#pragma once

#include "tools/snapctl/process/file_record.h"

/* Unless it returns JOURNAL_NONE, it also gives the count of commits. */
enum journal_mode database_read_header(const char *path, uint64_t *ret_commits);

bool database_is_in_transaction(const struct file *database, const struct locks *locks);

/* Whether each process that holds it can be told that it has another device or inode number. */
bool database_can_move(const struct tree *tree, const struct file *database);

/* Sets `of_database`. */
void databases_find_journals(const struct files *files);

/* Refuses if the copy could not safely use what is at its path. */
int database_check(const struct files *files, const struct file *database, bool is_new_instance);

/* Prepares its files. Those that are then FOUND_NOTHING are to be put back from the snapshot. */
int database_restore(struct snapshot *snapshot, const struct files *files, struct file *database);

/* Tells the copy of those whose numbers have changed. Call it just before reseed_copy(). */
int databases_announce_moves(const struct files *files, pid_t root);

/* Before that, on a thread that has the copy's mounts. */
void databases_find_moves(struct files *files);
