/* Reads one snapshot. Every function but the last may be called from many threads at once. */
#pragma once

#include "common/store/store.h"

struct snapshot;

/* Pins the snapshot and opens all its packs, so it stays readable after the store is closed, or
 * even deleted. A pack that is missing or cut short is OUTCOME_DAMAGED. */
int snapshot_open(struct store *store, const char *id, struct snapshot **ret_snapshot);

const struct snapshot_info *snapshot_info(const struct snapshot *snapshot);

/* Reads a part of a blob, rehashing each chunk. */
int snapshot_read(struct snapshot *snapshot, const struct blob *blob, uint64_t offset, void *buffer,
                  size_t size);

/* Reads a whole blob into memory that the caller frees. A NUL follows its last byte. */
int snapshot_load(struct snapshot *snapshot, const struct blob *blob, void **ret_data);

/* Fills `ret_hashes` with the names of the blob's chunk_count(blob->size) chunks. */
int snapshot_hashes(struct snapshot *snapshot, const struct blob *blob, struct hash *ret_hashes);

/* Reads full-sized chunks side by side into `buffer`, with one read for each run of neighbours.
 * It does NOT rehash them: the caller must. */
int snapshot_read_unchecked(struct snapshot *snapshot, const struct hash *hashes, size_t count,
                            void *buffer);

/* Reports a chunk whose bytes were wrong, so that no writer relies on that copy again.
 * Returns OUTCOME_DAMAGED, with a sentence that names the pack. */
int snapshot_blame(struct snapshot *snapshot, struct hash hash);

void snapshot_close(struct snapshot *snapshot);

static inline void snapshot_close_pointed(struct snapshot **snapshot) {
    snapshot_close(*snapshot);
}
