/* Whether the packs of a remote hold what its rows say. */
#pragma once

#include "common/store/writer.h"
#include "tools/snapctl/remote/chunk_table.h"

/* The rows that are wanted of one pack. */
struct load {
    const struct row *rows;
    size_t count;
    bool has_arrived; /* for a pull */
};

/* A pack's id is its number in its push, since rclone fetches files in the order of their names,
 * and then the start of its MD5, so that a storage's checksum can vouch for it. */
uint64_t pack_id_of(size_t number, const void *bytes, size_t size);

/* Groups rows that lie pack by pack, in an array that the caller frees. */
struct load *loads_of(const struct row *rows, size_t row_count, size_t *ret_count);

/* The failure for an errno from reading a pack, or 0. ENODATA means that it is damaged. */
int load_outcome(const struct remote *remote, struct remote_name name, int error);

/* Rehashes the load's chunks from its pack in `folder`, and writes them unless `packs` is NULL. */
int load_read(const struct remote *remote, int folder, const struct load *load,
              struct pack_writer *packs);

/* Marks each pack as damaged that is on the remote, but lacks a chunk of these rows, which lie pack
 * by pack. It reads back those that no checksum vouches for. */
int packs_check(struct remote *remote, const struct row *rows, size_t row_count);
