/* Tables and maps: files of rows that say where on a remote each chunk lies. */
#pragma once

#include "tools/snapctl/remote/remote.h"

/* Start from {0}. */
struct rows {
    struct row *items;
    size_t count, capacity;
};

#define AUTO_ROWS CLEANUP(rows_free)

void rows_free(struct rows *rows);

/* Pack by pack, and by their offsets. */
void rows_sort(struct rows *rows);

/* Whether the remote has the row's pack, at its full size and not known to be damaged. */
bool row_is_there(const struct remote *remote, const struct row *row);

/* A name for a table that depends only on what is in it. */
uint64_t rows_id(const struct row *rows, size_t count);

/* Writes a table or a map to the staging folder. */
int rows_stage(const struct remote *remote, const struct row *rows, size_t count,
               struct remote_file *file);

/* Appends those of one that has been fetched. */
int rows_load(const struct remote *remote, enum remote_kind kind, uint64_t id, struct rows *rows);
