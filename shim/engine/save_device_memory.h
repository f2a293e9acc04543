/* The bytes in the arena's regions, on their way to a snapshot. The gate is closed. */
#pragma once

#include "shim/engine/staging_copy.h"

/* Writes the chunks that the store lacks, but for those that fit a snapshot's staging copy. */
int regions_save(struct task *task);

/* Looking every chunk up in the store takes as long as hashing it. So a snapshot looks the previous
 * ones up before its stall, and declares those that have not changed after it. */
int regions_find_held(struct task *task);
int regions_declare_held(struct task *task);

/* These two take a log of that moment, and so are safe while the program runs. */

/* Sets each region's content. */
int regions_name(struct store_writer *writer, const struct chunk_list *chunks,
                 const struct log *log);

/* The allocated bytes in the chunks that differ from the previous list. */
int regions_count_changes(const struct log *log, const struct chunk_list *chunks,
                          const struct chunk_list *previous, uint64_t *ret_bytes);
