/* Frees the dead bytes of packs that no writer will come back to. A snapshot that names a mostly
 * dead pack is written anew, under its id, without that pack. */
#pragma once

#include "common/store/reader.h"

struct repack {
    /* Adds each chunk that the snapshot is made of, with its size. */
    int (*list_chunks)(struct snapshot *snapshot, struct index *chunks);
    /* Hears of each attempt. One that fails, with failure_text() set, does the snapshot no harm. */
    void (*report)(void *context, const char *id, int result);
    void *context;
    uint64_t deadline_ns; /* for the wait on gc, on the monotonic clock */
    uint64_t written_bytes;
};

/* The store is open for writing. The old packs go in the next gc. */
int store_repack(struct store *store, struct repack *repack);
