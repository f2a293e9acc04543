/* Compresses chunks on the CPU, where that is asked for or saves time. */
#pragma once

#include <stdatomic.h>

#include "common/codec/codec.h"
#include "common/store/open.h"

/* One for a writer. Start from {0}, with the first three and the lock filled in. */
struct squeeze_policy {
    const struct store *store;
    enum codec wish;
    bool awaits_disk; /* otherwise the medium is the page cache, which no codec can keep up with */
    atomic_size_t seen_chunks;
    pthread_mutex_t lock;
    bool is_measured;
    double ns_per_byte; /* that a thread waits for the medium; 0 if that is RAM */
};

/* Whether it may compress anything. */
bool squeeze_is_possible(const struct squeeze_policy *policy);

/* One for each thread, made on first use. */
struct squeezer;
void squeezer_free(struct squeezer *squeezer);

/* May replace a raw, full-sized chunk with a coded one, which lasts until the next call. */
void squeeze(struct squeeze_policy *policy, struct squeezer **squeezer, struct packed *chunk);
