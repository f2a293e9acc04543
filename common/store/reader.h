/* Reads one snapshot. Every function but the last may be called from many threads at once. */
#pragma once

#include "common/codec/codec.h"
#include "common/store/chunk_index.h"
#include "common/store/store.h"

struct manifest;
struct snapshot;

/* Pins the snapshot and opens all its packs, so it stays readable after the store is closed, or
 * even deleted. A pack that is missing or cut short is OUTCOME_DAMAGED. */
int snapshot_open(struct store *store, const char *id, struct snapshot **ret_snapshot);

/* Where the chunks of a snapshot that is still arriving come from. */
struct chunk_supplier {
    /* Puts one in `chunk->bytes` as it is stored, in no more than `size` bytes, and describes it.
     */
    int (*read)(void *context, struct hash hash, size_t size, struct packed *chunk);
    void (*close)(void *context);
    void *context;
};

/* Opens one that is not listed, and takes over its manifest. The supplier has whatever its packs
 * lack. snapshot_find_run() and snapshot_read_packed() do not find those chunks. */
int snapshot_open_arriving(const struct store *store, struct manifest *manifest,
                           struct chunk_supplier supplier, struct snapshot **ret_snapshot);

bool snapshot_is_supplied(const struct snapshot *snapshot, struct hash hash);

/* Reads such a chunk into `chunk->bytes`, and decodes it, but does not rehash it. */
int snapshot_read_supplied(const struct snapshot *snapshot, struct hash hash, size_t size,
                           bool leaves_floats, struct packed *chunk);

const struct snapshot_info *snapshot_info(const struct snapshot *snapshot);

/* The boot in which it was written. */
struct hash snapshot_boot(const struct snapshot *snapshot);

/* For a dump, which takes its descriptors away. The second gives NULL past the last pack. */
void snapshot_unpin(struct snapshot *snapshot);
int *snapshot_pack_fd(struct snapshot *snapshot, size_t number);

const struct manifest *snapshot_manifest(const struct snapshot *snapshot);

/* NULL if it has no such chunk. The location's `pack` is a place among the manifest's. */
const struct location *snapshot_locate(const struct snapshot *snapshot, struct hash hash);

/* Whether one of its packs has been rewritten, copied or marked corrupt since it was last known
 * whole. */
bool snapshot_is_suspect(const struct snapshot *snapshot);

/* Reads a part of a blob, rehashing each chunk. */
int snapshot_read(struct snapshot *snapshot, const struct blob *blob, uint64_t offset, void *buffer,
                  size_t size);

/* Reads a whole blob into memory that the caller frees. A NUL follows its last byte. */
int snapshot_load(struct snapshot *snapshot, const struct blob *blob, void **ret_data);

/* Fills `ret_hashes` with the names of the blob's chunk_count(blob->size) chunks. */
int snapshot_hashes(struct snapshot *snapshot, const struct blob *blob, struct hash *ret_hashes);

/* Reads a blob of one chunk as it is stored into `packed->bytes`, and rehashes it. */
int snapshot_read_packed(struct snapshot *snapshot, const struct blob *chunk,
                         struct packed *packed);

/* How runs of chunks are read. */
enum reading {
    READING_AUTO, /* past the page cache, for a pack that is mostly not in it */
    READING_CACHED,
    READING_DIRECT,
    READING_CUFILE, /* the caller's affair; here the same as READING_AUTO */
};

/* Call it before any thread reads. */
void snapshot_set_reading(struct snapshot *snapshot, enum reading reading);

/* Whether most of its bytes would be read past the page cache. */
bool snapshot_is_cold(struct snapshot *snapshot);

/* Full-sized chunks that lie side by side in a pack, under one codec. */
struct chunk_run {
    const struct pack *pack;
    int fd;
    bool is_cold;
    /* Whole pages, which may pass the file's end, and no more than CHUNK_SIZE for each chunk. */
    uint64_t offset, size;
    enum codec codec;
    const struct location *locations;
    size_t count;
};

/* The run that the first of the chunks starts. It must not be zeros. */
int snapshot_find_run(struct snapshot *snapshot, const struct hash *hashes, size_t count,
                      struct chunk_run *ret_run);

/* Reads full-sized chunks side by side into `buffer`, with one read for each run. Only a buffer
 * that starts a page can be read into past the page cache. It does NOT rehash them: the caller
 * must. Given `ret_chunks`, it leaves floats coded, and says where in the buffer each chunk is. */
int snapshot_read_unchecked(struct snapshot *snapshot, const struct hash *hashes, size_t count,
                            void *buffer, struct packed *ret_chunks);

/* Reports a chunk whose bytes were wrong, so that no writer relies on that copy again.
 * Returns OUTCOME_DAMAGED, with a sentence that names the pack. */
int snapshot_mark_corrupt(struct snapshot *snapshot, struct hash hash);

void snapshot_close(struct snapshot *snapshot);

static inline void snapshot_close_pointed(struct snapshot **snapshot) {
    snapshot_close(*snapshot);
}
