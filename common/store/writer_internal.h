/* A snapshot being written, as writer.c, pack_writer.c and publish.c share it. */
#pragma once

#include "common/store/compress.h"
#include "common/store/dedup.h"

struct store_writer {
    const struct store *store;
    int store_lock;
    bool durable;
    bool path_is_synced;
    bool imports;  /* the snapshot has its id and its time already */
    bool rewrites; /* and a file too, which is to be replaced */
    struct lineage lineage;
    bool transient;
    uint64_t keep;
    char seal[SEAL_SIZE];
    bool stays_sparse; /* for lack of space, it has not left all the packs that it would */
    uint64_t credited_bytes;
    uint64_t newest_ns; /* of the snapshots that were there */
    struct dedup *dedup;
    struct compress_policy policy;
    _Atomic uint64_t
        headroom_bytes;     /* of the disk, if the snapshot fits only by being compressed */
    bool listed;            /* others may have seen its packs, so only gc deletes them */
    pthread_mutex_t lock;   /* guards the rest */
    struct pack_ref *packs; /* its own; one that is not complete has only an id */
    size_t pack_count, pack_capacity;
    struct pack_writer *idle; /* those that gather blobs, and that no thread has acquired */
};

/* The failure for a negative errno. For a shortage, it says how much space the snapshot needs. */
int store_writer_fail(struct store_writer *writer, int error);

/* Blobs share packs: a thread acquires a pack_writer, which gathers chunks in memory and writes
 * them a batch at a time. There are only as many as there were threads at once. */
int pack_writer_acquire(struct store_writer *writer, struct pack_writer **ret_packs);
void pack_writer_release(struct pack_writer **packs);

/* Gives the place for the next chunk's bytes. They count only if pack_writer_keep() follows. */
int pack_writer_stage(struct pack_writer *packs, size_t size, void **ret_place);
void pack_writer_keep(struct pack_writer *packs, struct hash hash, size_t size);

/* Calls `add` for each number below `count`, on many threads. Neighbours go to the same pack. */
typedef int chunk_adder(void *context, struct pack_writer *packs, size_t number);
int pack_writer_spread(struct store_writer *writer, size_t count, chunk_adder *add, void *context);

int pack_writer_finish_idle(struct store_writer *writer);
void pack_writer_discard_idle(struct store_writer *writer);
