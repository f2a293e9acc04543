/* SQLite's databases. Between transactions a connection expects other processes to change its file,
 * so a copy takes the database as it now is, with every row that has been committed since the dump.
 * Inside a transaction it does not, and the database goes back to the dump, with its journal. */
#pragma once

#include "tools/snapctl/process/file_record.h"

enum journal_mode database_journal_mode(const char *path);

bool database_is_in_transaction(const struct file *database, const struct locks *locks);

/* Sets `of_database`. */
void databases_find_journals(const struct files *files);

/* Refuses if the copy could not safely use what is at its path. */
int database_check(const struct file *database, const struct locks *locks, bool is_new_instance);

/* Prepares its files. Those that are then FOUND_NOTHING are to be put back from the snapshot. */
int database_restore(struct snapshot *snapshot, const struct files *files, struct file *database);
