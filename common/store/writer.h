/* Writes one snapshot. Nothing is listed until store_writer_publish(). */
#pragma once

#include "common/store/lineage.h"
#include "common/store/reader.h"

struct store_writer_options {
    bool durable;          /* publishing waits until all that the snapshot refers to is on disk */
    bool precedes_durable; /* a durable snapshot is about to rely on it */
    enum codec compress;
    bool reread; /* rehash each stored chunk before relying on it */
    /* Hears of that work, from many threads, and may end it with a failure. Or NULL. */
    int (*on_reread)(void *context, uint64_t bytes);
    void *context;
    struct lineage lineage;
    bool transient;       /* it is of no use once its process has ended */
    uint64_t keep;        /* only to be recorded */
    const char *replaces; /* a snapshot that the caller will forget afterwards, or NULL */
    const char *follows;  /* one that is likely to have much of this one, or NULL */
    bool outdates;        /* retention will drop those before it, so it leaves mostly dead packs */
    const struct index *leaves; /* or else exactly these packs, by pack_key(); or NULL */
    uint64_t deadline_ns;       /* for the wait on gc, on the monotonic clock */
};

struct store_writer;

/* Holds off gc while it lives. The store must outlive it. */
int store_writer_new(struct store *store, const struct store_writer_options *options,
                     struct store_writer **ret_writer);

/* Without a successful publish, this deletes the packs that were written. Every pack_writer must
 * have been finished first, even after a failure. */
void store_writer_free(struct store_writer *writer);

/* Declares full-sized chunks that the snapshot needs, all in one call. Sets ret_missing[i] for
 * those that the caller must add through a pack_writer: each distinct one once, and never zeros.
 * Chunks that survive only in a mostly dead pack count as missing, so that the pack can go. Fails
 * at once, saying how much is needed, if the disk plainly lacks the space. */
int store_writer_need(struct store_writer *writer, const struct hash *hashes, size_t count,
                      bool *ret_missing);

/* Only asks: sets ret_lacking[i] for each chunk that is not zeros, and neither stored whole nor
 * declared. */
void store_writer_lacks(struct store_writer *writer, const struct hash *hashes, size_t count,
                        bool *ret_lacking);

/* Only asks: sets ret_held[i] for chunks that store_writer_need() is sure not to find missing, so
 * that they can be declared once their bytes are gone. */
void store_writer_holds(struct store_writer *writer, const struct hash *hashes, size_t count,
                        bool *ret_held);

/* Whether the store had no snapshot, and so has nothing to reread. */
bool store_writer_is_first(const struct store_writer *writer);

/* For a writer that rereads: does so now, on many threads, for those of the chunks that are stored.
 * It declares none. What has rotted is lacking from then on. */
int store_writer_reread(struct store_writer *writer, const struct hash *hashes, size_t count);
int store_writer_reread_blobs(struct store_writer *writer, const struct blob *blobs, size_t count);

/* Spares it the rereading of blobs that the caller has lately read from that snapshot. Returns 1,
 * or 0 if this store has no such snapshot. */
int store_writer_trust(struct store_writer *writer, const char *id, const struct blob *blobs,
                       size_t count);

/* The bytes that its disk can still take. */
uint64_t store_writer_space(const struct store_writer *writer);

/* The codec that was asked for, and whether raw chunks may be compressed on the CPU. */
enum codec store_writer_codec(const struct store_writer *writer);
bool store_writer_compresses(const struct store_writer *writer);

/* One per thread; they write to separate packs, in parallel. */
struct pack_writer;

int pack_writer_new(struct store_writer *writer, struct pack_writer **ret_packs);

/* Appends full-sized chunks, many with one write. It may compress raw ones, in place. */
int pack_writer_add(struct pack_writer *packs, const struct hash *hashes,
                    const struct packed *chunks, size_t count);

/* Appends one chunk of any size, as it is stored. The caller has checked it against its hash. */
int pack_writer_put(struct pack_writer *packs, struct hash hash, const struct packed *chunk);

/* Completes the last pack, and frees `packs` whatever the result. */
int pack_writer_finish(struct pack_writer *packs);

/* All but the last of the rest may be called from many threads at once. */

/* Hashes and stores bytes. Other threads may be changing them: each chunk is copied first. */
int store_writer_add_bytes(struct store_writer *writer, const void *data, uint64_t size,
                           struct blob *ret_blob);

/* The same for a part of a file, which is read a piece at a time. */
int store_writer_add_file(struct store_writer *writer, int fd, uint64_t offset, uint64_t size,
                          struct blob *ret_blob);

/* Has `fetch` fill in each of `count` full-sized chunks, on many threads, and stores them. */
typedef int chunk_fetcher(void *context, size_t number, void *buffer);
int store_writer_add_chunks(struct store_writer *writer, chunk_fetcher *fetch, void *context,
                            size_t count, struct hash *ret_hashes);

/* Makes a blob of full-sized chunks that were added so, or declared with store_writer_need(). */
int store_writer_add_hashes(struct store_writer *writer, const struct hash *hashes, size_t count,
                            struct blob *ret_blob);

/* Returns 1 and refers to the blob if the store has all of it, and 0 if it must be added. */
int store_writer_reuse(struct store_writer *writer, const struct blob *blob);

/* The same, but copies what the store lacks from a snapshot, which may be another store's, and
 * rehashes it on the way. Uses many threads for large blobs. It does not reread that snapshot's own
 * packs, and a writer that has no lineage takes its. */
int store_writer_copy(struct store_writer *writer, struct snapshot *from, const struct blob *blobs,
                      size_t count);

/* Only to be recorded. */
void store_writer_seal(struct store_writer *writer, const char *seal);

/* Counts bytes that another writer has added for this snapshot's sake as stored by it. */
void store_writer_credit(struct store_writer *writer, uint64_t bytes);

/* Lists the snapshot, and fills in the fields of `info` that the store sets. */
int store_writer_publish(struct store_writer *writer, struct snapshot_info *info);
