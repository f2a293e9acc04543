/* What a writer has: the chunks of older packs that it may rely on, and those that it has promised
 * to write. Decides which packs the snapshot will name. Safe for many threads, up to stock_tidy().
 */
#pragma once

#include "common/store/disk_index.h"
#include "common/store/writer.h"

struct stock;

/* The caller holds the store's lock for as long as this lives. */
int stock_new(const struct store *store, const struct store_writer_options *options,
              struct stock **ret_stock);
void stock_free(struct stock *stock);

/* In a crowded store, it may have no records. */
const struct census *stock_census(const struct stock *stock);
struct hints *stock_hints(struct stock *stock);

/* As store_writer_need(), given the bytes that the disk has room for. */
int stock_need(struct stock *stock, const struct hash *hashes, size_t count, uint64_t room,
               bool *ret_missing);

/* As store_writer_lacks() and store_writer_holds(). */
void stock_lacks(struct stock *stock, const struct hash *hashes, size_t count, bool *ret_lacking);
void stock_holds(struct stock *stock, const struct hash *hashes, size_t count, bool *ret_held);

/* Returns 1 and relies on the chunk if it is stored or promised, and 0 if not. */
int stock_use(struct stock *stock, struct hash hash);

/* The same, but 0 is the caller's promise to write it. */
int stock_claim(struct stock *stock, struct hash hash, size_t size);

/* Whether each of the chunks is relied on or promised. */
bool stock_covers(struct stock *stock, const struct hash *hashes, size_t count);

/* A chunk_source over the older packs. */
int stock_read(void *stock, struct hash hash, void *buffer, size_t size);

/* Records that a complete pack keeps these promises. */
void stock_deliver(struct stock *stock, const struct pack_entry *entries, size_t count);

/* All that has been promised, whether delivered or not. */
uint64_t stock_promised_bytes(struct stock *stock);

/* Gives up packs that are mostly dead, or too many and small. Each chunk that the snapshot needs
 * from them is promised anew, and handed to `write`. */
int stock_tidy(struct stock *stock, chunk_visitor *write, void *context);

/* Appends the older packs that are relied on. Fails if a promise was not kept. */
int stock_list(const struct stock *stock, struct pack_ref **refs, size_t *count, size_t *capacity);
