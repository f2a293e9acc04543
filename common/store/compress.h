/* Compresses chunks on the CPU, where that is asked for or saves time.
 *
 * No codec keeps up with RAM, so `auto` weighs them only when a command waits for a disk. It times
 * one write. Each thread then samples chunks, and takes the codec with the least time to compress
 * and write. That suits reading the disk, and may slow a restore from the page cache. */
#pragma once

#include <stdatomic.h>

#include "common/codec/codec.h"
#include "common/store/open.h"

/* One for a writer. Start from {0}, with the first three and the lock filled in. */
struct compress_policy {
    const struct store *store;
    enum codec requested;
    bool awaits_disk; /* otherwise the medium is the page cache, which no codec can keep up with */
    atomic_size_t seen_chunks;
    pthread_mutex_t lock;
    bool is_measured;
    double ns_per_byte; /* that a thread waits for the medium; 0 if that is RAM */
};

/* Whether it may compress anything. */
bool compress_is_possible(const struct compress_policy *policy);

/* One for each thread, made on first use. */
struct compressor;
void compressor_free(struct compressor *compressor);

/* May replace a raw, full-sized chunk with a coded one, which lasts until the next call. */
void compress_chunk(struct compress_policy *policy, struct compressor **compressor,
                    struct packed *chunk);
