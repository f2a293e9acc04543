/* A store in a folder of its own, and made-up device memory to save in it. */
#pragma once

#include <criterion/criterion.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/store/reader.h"
#include "common/store/writer.h"
#include "tests/unit/store/faults.h"

#define STORE_SUITE(name) TestSuite(name, .init = set_up, .fini = tear_down, .timeout = 120)
#define AUTO_SNAPSHOT CLEANUP(snapshot_close_pointed)

#define OK(call) expect_outcome(call, OUTCOME_DONE, "", #call, __LINE__)
#define FAILS(call, outcome, words) expect_outcome(call, outcome, words, #call, __LINE__)
void expect_outcome(int result, enum outcome outcome, const char *words, const char *call,
                    int line);

/* The tests run in the folder that holds it. */
#define STORE "my store"
extern struct store *store;

void set_up(void);
void tear_down(void);
void remove_tree(const char *path);

/* From here on, the store has an index. */
void crowd(void);
#define INDEX STORE "/gpusnap-index"

/* Makes a test that runs as root subject to permissions, with a store of its own. */
void drop_privilege(void);

uint64_t next_random(uint64_t *state);

/* Bytes that depend on the seed alone; zeros for seed 0. The caller frees them. */
void *bytes_of(uint64_t seed, size_t size);

/* Device memory, with a seed for each chunk. */
#define MEMORY_CHUNKS_MAX 128
struct memory {
    size_t count;
    uint64_t seeds[MEMORY_CHUNKS_MAX];
};
struct memory memory_of(uint64_t first_seed, size_t count);

struct store_writer *begin(struct store_writer_options options);

/* Declares the memory, and writes what is missing. */
int add_raw(struct pack_writer *packs, const struct hash *hashes, size_t count, char *bytes);
int add_memory(struct store_writer *writer, const struct memory *memory, struct blob *ret_blob);

/* Publishes and frees. */
struct snapshot_info finish(struct store_writer *writer, struct blob log);

/* A snapshot whose `log` is the memory, and whose `changed_bytes` counts what was missing. */
int try_save(const struct memory *memory, struct store_writer_options options,
             struct snapshot_info *info);
struct snapshot_info save_with(const struct memory *memory, struct store_writer_options options);
struct snapshot_info save(const struct memory *memory);

/* Saves, forgets the earlier snapshot, and runs gc. */
void replace(const struct memory *memory, struct snapshot_info *info);

struct snapshot *open_snapshot(const struct snapshot_info *info);
void expect_memory(struct snapshot *snapshot, const struct memory *memory);
void expect_saved(const struct snapshot_info *info, const struct memory *memory);
void expect_blob(struct snapshot *snapshot, const struct blob *blob, const void *bytes,
                 size_t size);

struct path {
    char text[128];
};
struct path snapshot_path(const struct snapshot_info *info);
struct path largest_pack(void);

/* Of the files under packs/ and snapshots/. */
struct on_disk {
    size_t files;
    uint64_t bytes;
};
struct on_disk on_disk(void);
size_t listed_count(void);

/* Leaves the mtime alone, as decay does. A negative offset counts from the end. */
void flip_bit(const char *path, off_t offset);
void write_file(const char *path, const void *bytes, size_t size);
