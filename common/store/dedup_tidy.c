/* Chooses the older packs that a snapshot gives up, and moves what it needs out of them. */
#include "common/base/failure.h"
#include "common/store/dedup_internal.h"
#include "common/store/writer_internal.h"

/* A snapshot that takes little from each of too many packs merges the least used. */
#define MINOR_USE (32 * MIB)
#define MINOR_PACKS_MAX 64
#define MINOR_PACKS_KEPT 32

#define BYTES_PER_THREAD (64 * MIB) /* a small job should not leave many small packs */

struct tidying {
    struct store_writer *writer;
    struct old_pack **packs; /* those that are used; first those to give up */
    size_t count, leaving;
    uint64_t moving_bytes;
};

static int promise_used(struct dedup *dedup, const struct old_pack *old, const struct pack *pack,
                        bool *ret_moving) {
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < pack->count; i++) {
        struct location *location = index_find(&dedup->index, pack->entries[i].hash);
        ret_moving[i] = pack_of(dedup, location) == old && location->used;
        if (ret_moving[i])
            TRY(dedup_promise(dedup, location, location->hash, location->size));
    }
    return 0;
}

static int write_moved(void *packs, struct hash hash, const struct packed *chunk) {
    return pack_writer_put(packs, hash, chunk);
}

static int move_out(void *context, size_t number) {
    const struct tidying *job = context;
    struct dedup *dedup = job->writer->dedup;
    AUTO_PACK struct pack pack = PACK_CLOSED;
    CLEANUP(pack_writer_release) struct pack_writer *packs = NULL;
    TRY(pack_writer_acquire(job->writer, &packs));
    TRY(pack_load(&pack, dedup->store, &job->packs[number]->record.ref));
    AUTO_FREE bool *moving = calloc(pack.count + 1, sizeof *moving);
    TRY(moving ? promise_used(dedup, job->packs[number], &pack, moving) : fail_memory());
    return pack_scan(&pack, moving, write_moved, packs);
}

static bool is_worth_leaving(const struct dedup *dedup, const struct old_pack *old) {
    const struct store_writer_options *options = &dedup->options;
    if (options->leaves)
        return index_find(options->leaves, pack_key(old->record.ref.id));
    return goes_with_replaced(dedup, old) ||
           (options->outdates && pack_is_mostly_dead(&old->record.ref, old->used_bytes));
}

static void leave(struct tidying *job, size_t number) {
    struct old_pack *old = job->packs[number];
    job->moving_bytes += old->used_bytes;
    job->packs[number] = job->packs[job->leaving];
    job->packs[job->leaving++] = old;
}

static int compare_use(const void *left, const void *right) {
    uint64_t a = (*(struct old_pack *const *)left)->used_bytes;
    uint64_t b = (*(struct old_pack *const *)right)->used_bytes;
    return (a > b) - (a < b);
}

static void sort_staying(struct tidying *job) {
    qsort(job->packs + job->leaving, job->count - job->leaving, sizeof(struct old_pack *),
          compare_use);
}

static void choose(struct tidying *job, const struct dedup *dedup) {
    uint64_t space = store_space(dedup->store);
    space -= MIN(space, space / 16 + CHUNK_SIZE); /* for the tables, and for others */
    sort_staying(job);
    for (size_t i = 0; i < job->count; i++) {
        const struct old_pack *old = job->packs[i];
        bool fits = job->moving_bytes + old->used_bytes <= space;
        if (old->trust == TRUST_NONE || (fits && is_worth_leaving(dedup, old)))
            leave(job, i);
        else
            job->writer->stays_sparse |= is_worth_leaving(dedup, old);
    }
    sort_staying(job);
    size_t minor_end = job->leaving;
    while (minor_end < job->count && job->packs[minor_end]->used_bytes < MINOR_USE)
        minor_end++;
    if (minor_end - job->leaving > MINOR_PACKS_MAX)
        while (job->leaving < minor_end - MINOR_PACKS_KEPT)
            leave(job, job->leaving);
}

int dedup_tidy(struct store_writer *writer) {
    struct dedup *dedup = writer->dedup;
    AUTO_FREE struct old_pack **packs = calloc(dedup->pack_count + 1, sizeof(struct old_pack *));
    if (!packs)
        return fail_memory();
    struct tidying job = {writer, .packs = packs};
    for (struct old_pack *old = dedup->packs; old < dedup->packs + dedup->pack_count; old++)
        if (old->used_bytes)
            packs[job.count++] = old;
    choose(&job, dedup);
    return run_each(job.leaving, worker_count(howmany(job.moving_bytes, BYTES_PER_THREAD)),
                    move_out, &job);
}
