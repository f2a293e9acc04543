/* Moves chunks between device memory and the store, on many threads, through a workspace's staging
 * memory. */
#pragma once

#include <stdatomic.h>

#include "common/gpu/chunk_list.h"
#include "common/gpu/workspace.h"
#include "common/store/reader.h"
#include "common/store/writer.h"

/* Shared with a thread that watches the transfer. */
struct progress {
    _Atomic uint64_t done_bytes, total_bytes;
    atomic_bool cancelled;
    bool must_finish; /* even if it is cancelled */
};

/* Fails if the work should be given up. */
int progress_check(const struct progress *progress);

/* Where chunks go. Each thread passes its own `state`, which starts as NULL. */
struct sink {
    /* Returns 1 if it wants no more. */
    int (*add)(struct sink *sink, void **state, const struct hash *hashes,
               const struct packed *chunks, size_t count);
    int (*finish)(struct sink *sink, void *state);
    void *context;
    uint32_t floats_min; /* a chunk that would code to less comes raw */
};

int pipeline_drain(struct workspace *workspace, const struct chunk_list *chunks, struct sink *sink,
                   struct progress *progress);

/* The same into the store. */
int pipeline_save(struct workspace *workspace, const struct chunk_list *chunks,
                  struct store_writer *writer, struct progress *progress);

/* Where chunks come from. */
struct source {
    /* As snapshot_read_unchecked(). */
    int (*read)(void *context, const struct hash *hashes, size_t count, void *buffer,
                struct packed *ret_chunks);
    void *context;
    bool is_disk;
};

/* Does not check what it loads: hash it afterwards. */
int pipeline_fill(struct workspace *workspace, const struct chunk_list *chunks,
                  const struct source *source, struct progress *progress);

/* The same from the store. */
int pipeline_load(struct workspace *workspace, const struct chunk_list *chunks,
                  struct snapshot *snapshot, struct progress *progress);
