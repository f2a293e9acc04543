/* A snapshot, opened with its log, and the memory in it. */
#pragma once

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/object_log/records.h"

#define AUTO_STORED CLEANUP(stored_close)

struct stored {
    struct snapshot *snapshot;
    const struct snapshot_info *info;
    struct log log;
};

/* `name` is an id, a prefix of one, a tag or "latest". The last two may have meant a snapshot whose
 * file is unreadable, so they warn of each. */
int stored_resolve(struct store *store, const char *name, struct snapshot_info *ret_info);
int stored_resolve_remote(struct store *listed, const char *name, struct snapshot_info *ret_info);
int stored_find(const char *store_path, const char *name, struct snapshot_info *ret_info);

/* sudo changes the default store. If that may be why the store lacks something, says how to list
 * the other one, for the caller to free. Otherwise NULL. */
char *stored_suggest_other_store(const char *store_path);

/* Start from {0}, and close it whatever the result. */
int stored_open(const char *store_path, const char *name, struct stored *stored);
int stored_open_id(struct store *store, const char *id, struct stored *stored);

/* The newest that is older, and has the same pid and command. Leaves it closed if there is none. */
int stored_open_earlier(const char *store_path, const struct snapshot_info *later,
                        struct stored *stored);

void stored_close(struct stored *stored);

/* Refuses one that a new process cannot replay. */
int stored_check_replayable(const struct stored *stored);

/* A snapshot holds code. So root loads one only from its own store, or into a process of `uid` from
 * that user's. */
int stored_check_trusted(const char *store_path, uint32_t uid);

/* The record with this number, which must not be 0. */
static inline const struct record *log_record(const struct log *log, uint64_t number) {
    return &log->records[number - 1];
}

void log_count_objects(const struct log *log, uint64_t ret_counts[RECORD_TYPE_END]);

/* Memory that the program can address: an allocation, a mapping, a pinned block or a global. It
 * borrows from the log. */
struct block {
    uint64_t address, size;
    const struct blob *blob; /* which holds its bytes, from `offset` on */
    uint64_t offset;
    const struct record *record;
    struct hash image; /* of a global's module */
};

/* The kinds of block. `key` names their list in JSON. */
extern const struct block_kind {
    enum record_type type;
    const char *key, *title;
} block_kinds[5];

#define DEVICE_BLOCK_KINDS 2 /* the first of them: allocations and mappings */

/* The blocks of one type, in an array that the caller frees, sorted by block_compare(). */
struct block *log_blocks(const struct log *log, enum record_type type, size_t *ret_count);

/* Equal for the same block in two snapshots. Globals move, so they go by name and image; the
 * rest go by address. */
int block_compare(const struct block *a, const struct block *b);
