/* What a writer has: the chunks of older packs that it may rely on, and those that it has promised
 * to write. Decides which packs the snapshot will name. Safe for many threads, up to dedup_tidy().
 */
#pragma once

#include "common/store/disk_index.h"
#include "common/store/writer.h"

struct dedup;

/* The caller holds the store's lock for as long as this lives. */
int dedup_new(const struct store *store, const struct store_writer_options *options,
              struct dedup **ret_dedup);
void dedup_free(struct dedup *dedup);

/* In a crowded store, it may have no records. */
const struct pack_refs *dedup_pack_refs(const struct dedup *dedup);
struct disk_index *dedup_disk_index(struct dedup *dedup);

/* As `follows` in the options, for one more snapshot. */
int dedup_follow(struct dedup *dedup, const char *id);

/* As store_writer_need(), given the bytes that the disk has space for. */
int dedup_need(struct dedup *dedup, const struct hash *hashes, size_t count, uint64_t space,
               bool *ret_missing);

/* As store_writer_reread(). */
int dedup_reread(struct dedup *dedup, const struct hash *hashes, size_t count);

/* Spares these chunks the rereading, where they lie in that snapshot's packs. */
int dedup_trust(struct dedup *dedup, const struct manifest *manifest, const struct hash *hashes,
                size_t count);

/* As store_writer_lacks() and store_writer_holds(). */
void dedup_lacks(struct dedup *dedup, const struct hash *hashes, size_t count, bool *ret_lacking);
void dedup_holds(struct dedup *dedup, const struct hash *hashes, size_t count, bool *ret_held);

/* Returns 1 and relies on the chunk if it is stored or promised. Otherwise returns 0, and promises
 * it unless `size` is 0. */
int dedup_claim(struct dedup *dedup, struct hash hash, size_t size);

/* Whether each of the chunks is relied on or promised. */
bool dedup_covers(struct dedup *dedup, const struct hash *hashes, size_t count);

/* A chunk_source over the older packs. */
int dedup_read(void *dedup, struct hash hash, void *buffer, size_t size);

/* Records that a complete pack keeps these promises. */
void dedup_deliver(struct dedup *dedup, const struct pack_entry *entries, size_t count);

/* All that has been promised, whether delivered or not. */
uint64_t dedup_promised_bytes(struct dedup *dedup);

/* Gives up packs that are damaged, mostly dead, or too many and small. The writer stores again each
 * chunk that the snapshot needs from them. */
int dedup_tidy(struct store_writer *writer);

/* Appends the older packs that are relied on, newest first. Fails if a promise was not kept. */
int dedup_list(const struct dedup *dedup, struct pack_ref **refs, size_t *count, size_t *capacity);

/* Fails if a chunk that it called missing was never written. */
int dedup_check_delivered(const struct dedup *dedup);
