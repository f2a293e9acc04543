/* The bytes in regions and globals, on their way to and from a snapshot. The gate is closed. */
#pragma once

#include "shim/engine/staging_copy.h"
#include "shim/objects/code/global_aliases.h"

/* regions.c */

/* Zeroes what lies between allocations, sets the size of each region's content, and lists its
 * chunks, without their hashes. */
int regions_list_chunks(struct chunk_list *ret_chunks);

/* Writes the chunks that the store lacks, but for those that fit a stash, if one is given. */
int regions_save(struct task *task, struct staging_copy *staging_copy);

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

/* globals.c */

struct globals {
    struct global_copy {
        struct record *record;
        struct object *context;
        uint64_t address; /* now */
        unsigned char *bytes;
        void *kept; /* its saved contents, in a copy that has no store */
    } * copies;
    size_t count;
    unsigned char *bytes;
};

/* Lists the live globals. */
int globals_list(struct globals *ret_globals);

/* Copies each listed global to the host. */
int globals_read(struct globals *globals);

int globals_save(struct store_writer *writer, const struct globals *globals);

/* Gives each global that has been read the contents that its record names. With no snapshot, they
 * are those that it has kept. */
int globals_load(struct snapshot *snapshot, const struct globals *globals);

void globals_free(struct globals *globals);

/* pointer_scan.c: addresses of globals that are kept in memory, and would be stale after a replay.
 */

/* In an array that the caller frees. */
int pointer_scan_prepare(const struct globals *globals, struct watch *ret_watch);

/* Adds a reason for a sighting in device memory, and searches globals and host memory. */
int pointer_scan_report(const struct globals *globals, const struct watch *watch,
                        struct reasons *reasons);
