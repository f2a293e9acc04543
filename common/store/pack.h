/* A pack file: chunks, then a table of them, then a footer. formats.md gives the bytes. */
#pragma once

#include "common/codec/codec.h"
#include "common/store/chunk_index.h"
#include "common/store/open.h"

#define PACK_SIZE_MAX (256 * MIB)
#define PACK_CHUNKS_MAX 65536
#define PACK_ALIGNMENT 4096 /* of full-sized chunks that are raw */
#define PACK_LINE_SIZE 128  /* the GPU reads floats 6% faster from the start of such a line */

/* A row of the table, as it is stored. */
struct pack_entry {
    struct hash hash; /* of the raw bytes */
    uint32_t offset, stored_size, raw_size;
    uint32_t codec;
};

/* A pack that has coded chunks keeps one of these for each row, just before its table, so that rot
 * can be ruled out without decoding. Nothing guards them, and older packs have other bytes there:
 * a chunk that does not match its own is decoded after all. */
static inline uint64_t pack_digest_of(struct hash hash, const struct packed *chunk) {
    return chunk->codec ? hash_of(chunk->bytes, chunk->size).low ^ hash.low : 0;
}

/* How a snapshot file names a pack, as it is stored. */
struct pack_ref {
    uint64_t id, created_ns;
    uint32_t size, chunk_count;
    struct hash checksum; /* of the table and footer */
};

/* For an index of packs by their ids. */
static inline struct hash pack_key(uint64_t id) {
    return hash_of(&id, sizeof id);
}

/* Whether a pack can hold this many chunks, which end at `data_size`. */
bool pack_fits(uint64_t data_size, size_t chunk_count);

bool pack_ref_is_sound(const struct pack_ref *ref);

/* Ends a pack with its table, and sets its mtime. Returns 0 or a negative errno. */
int pack_seal(int fd, uint64_t id, uint64_t data_size, const struct pack_entry *entries,
              size_t count, struct pack_ref *ret_ref);

/* A pack that is open for reading. Start from PACK_CLOSED. */
struct pack {
    int fd;
    uint64_t id;
    const char *store_path;     /* borrowed, for messages */
    struct pack_entry *entries; /* the rest is set by pack_load() */
    size_t count;
    uint64_t table_offset, sealed_mtime_s;
    bool touched;       /* its mtime is no longer that one */
    signed char warmth; /* see pack_is_cold(); 0 until that is asked */
};

#define PACK_CLOSED ((struct pack){.fd = -1})
#define AUTO_PACK CLEANUP(pack_close)

int pack_open(struct pack *pack, const struct store *store, uint64_t id);

/* Opens the pack and reads its table, checking that it is the one that `ref` names. */
int pack_load(struct pack *pack, const struct store *store, const struct pack_ref *ref);

void pack_close(struct pack *pack);

static inline struct location pack_location(const struct pack_entry *entry, uint32_t number) {
    return (struct location){entry->hash,
                             number,
                             entry->offset,
                             entry->raw_size,
                             .codec = (uint8_t)entry->codec,
                             .coded_size = (uint16_t)entry->stored_size};
}

/* What the chunk takes of its pack. */
static inline uint64_t pack_bytes_of(const struct location *location) {
    return location_stored_size(location) + sizeof(struct pack_entry);
}

static inline bool pack_is_mostly_dead(const struct pack_ref *ref, uint64_t live_bytes) {
    return live_bytes < ref->size / 2;
}

/* Adds the loaded table to the index, under the given number. */
int pack_index(const struct pack *pack, uint32_t number, struct index *index);

/* Reads bytes as they are. */
int pack_read(const struct pack *pack, uint64_t offset, void *buffer, size_t size);

/* Whether the page cache lacked most of it when this was first asked. In bulk_read.c. */
bool pack_is_cold(struct pack *pack, uint64_t size);

/* Reads one chunk, and rehashes it. */
int pack_read_chunk(const struct pack *pack, const struct location *location, void *buffer);

/* The same, but leaves it as it is stored, in `chunk->bytes`. */
int pack_read_packed(const struct pack *pack, const struct location *location,
                     struct packed *chunk);

/* Reads and checks a loaded pack's chunks: those of the `wanted` rows, or with NULL all. Hands them
 * to `visit` unless that is NULL. */
typedef int chunk_visitor(void *context, struct hash hash, const struct packed *chunk);
int pack_scan(const struct pack *pack, const bool *wanted, chunk_visitor *visit, void *context);

/* Touches the pack, which makes writers rehash it before they rely on it. Best effort. */
void pack_mark_suspect(const struct pack *pack);

/* Returns 1, 0 or a shortage. Checks the table, and rehashes the chunks if asked to or if the pack
 * is suspect. One that passes is then no longer suspect. */
int pack_is_whole(const struct store *store, const struct pack_ref *ref, bool rehashes);

/* A time of the file system's at which the pack was not yet complete, and as late as can be told.
 * It is UINT64_MAX for one that has no footer, and 0 if that cannot be read. */
uint64_t pack_begun_ns(const struct store *store, uint64_t id);

/* Marks it suspect, and returns OUTCOME_DAMAGED. */
int pack_mark_corrupt(const struct pack *pack, uint64_t offset);
