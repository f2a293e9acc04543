/* Reads what a writer is about to rely on: suspect packs in full, and if it rereads, each chunk. */
#include "common/base/failure.h"
#include "common/store/dedup_internal.h"

static int report(const struct dedup *dedup, uint64_t bytes) {
    const struct store_writer_options *options = &dedup->options;
    return options->on_reread ? options->on_reread(options->context, bytes) : 0;
}

static int check_suspect(const struct dedup *dedup, struct old_pack *old) {
    LOCK_SCOPE(&old->rehashing);
    if (old->trust != TRUST_SUSPECT)
        return 0;
    int is_whole = pack_is_whole(dedup->store, &old->record.ref, true);
    TRY(is_whole);
    old->is_rehashed = true;
    old->trust = is_whole ? TRUST_WHOLE : TRUST_NONE;
    return report(dedup, old->record.ref.size);
}

bool dedup_must_check(const struct dedup *dedup, const struct location *location) {
    const struct old_pack *old = pack_of(dedup, location);
    enum trust trust = old ? old->trust : TRUST_NONE;
    return trust == TRUST_SUSPECT || (trust == TRUST_WHOLE && dedup->options.reread &&
                                      !location->checked && !old->is_rehashed);
}

/* Damage is no failure, but ends the trust in the pack. */
static int note_damage(struct old_pack *old, int result) {
    if (result == -OUTCOME_RETRY)
        return result;
    if (result < 0)
        old->trust = TRUST_NONE;
    return 0;
}

static void mark_checked(struct dedup *dedup, const struct old_pack *old, struct hash hash) {
    LOCK_SCOPE(&dedup->lock);
    struct location *found = index_find(&dedup->index, hash);
    found->checked |= pack_of(dedup, found) == old;
}

int dedup_check_one(struct dedup *dedup, const struct location *location) {
    struct old_pack *old = pack_of(dedup, location);
    TRY(check_suspect(dedup, old));
    if (old->is_rehashed)
        return 0;
    AUTO_FREE void *buffer = malloc(CHUNK_SIZE);
    AUTO_PACK struct pack pack = PACK_CLOSED;
    int result = buffer ? pack_open(&pack, dedup->store, old->record.ref.id) : fail_memory();
    TRY(note_damage(old, result < 0 ? result : pack_read_chunk(&pack, location, buffer)));
    mark_checked(dedup, old, location->hash);
    return report(dedup, location->size);
}

struct checking {
    struct dedup *dedup;
    struct index unread;
    bool *has_unread; /* for each pack */
    size_t pack_count;
};

static void checking_free(struct checking *job) {
    index_free(&job->unread);
    free(job->has_unread);
}

static int list_unread(struct checking *job, const struct hash *hashes, size_t count) {
    struct dedup *dedup = job->dedup;
    LOCK_SCOPE(&dedup->lock);
    job->pack_count = dedup->pack_count;
    job->has_unread = calloc(job->pack_count + 1, sizeof *job->has_unread);
    if (!job->has_unread)
        return fail_memory();
    for (size_t i = 0; dedup->options.reread && i < count; i++) {
        const struct location *location = dedup_find_nth(dedup, hashes, count, i);
        if (!dedup_must_check(dedup, location))
            continue;
        job->has_unread[location->pack] = true;
        TRY(index_reserve(&job->unread, 1));
        index_add(&job->unread, location);
    }
    return 0;
}

struct rereading {
    struct dedup *dedup;
    const struct old_pack *old;
    int reported; /* a failure of that says nothing of the pack */
};

static int note_reread(void *context, struct hash hash, const struct packed *chunk) {
    struct rereading *job = context;
    mark_checked(job->dedup, job->old, hash);
    return job->reported = report(job->dedup, chunk->codec ? CHUNK_SIZE : chunk->size);
}

static int scan_unread(const struct checking *job, size_t number, struct rereading *rereading) {
    AUTO_PACK struct pack pack = PACK_CLOSED;
    TRY(pack_load(&pack, job->dedup->store, &rereading->old->record.ref));
    AUTO_FREE bool *wanted = calloc(pack.count + 1, sizeof *wanted);
    if (!wanted)
        return fail_memory();
    for (size_t i = 0; i < pack.count; i++) {
        const struct location *location = index_find(&job->unread, pack.entries[i].hash);
        wanted[i] = location && location->pack == number;
    }
    return pack_scan(&pack, wanted, note_reread, rereading);
}

static bool awaits_check(const struct checking *job, size_t number) {
    const struct old_pack *old = &job->dedup->packs[number];
    return job->has_unread[number] || (old->is_wanted && old->trust == TRUST_SUSPECT);
}

static int check_pack(void *context, size_t number) {
    const struct checking *job = context;
    struct old_pack *old = &job->dedup->packs[number];
    if (!awaits_check(job, number))
        return 0;
    TRY(check_suspect(job->dedup, old));
    if (old->is_rehashed || old->trust == TRUST_NONE)
        return 0;
    struct rereading rereading = {job->dedup, .old = old};
    int result = scan_unread(job, number, &rereading);
    return rereading.reported < 0 ? result : note_damage(old, result);
}

int dedup_check_known(struct dedup *dedup, const struct hash *hashes, size_t count) {
    CLEANUP(checking_free) struct checking job = {.dedup = dedup};
    TRY(list_unread(&job, hashes, count));
    size_t threads = 0;
    for (size_t i = 0; i < job.pack_count; i++)
        threads += awaits_check(&job, i);
    return run_each(job.pack_count, worker_count(threads), check_pack, &job);
}

int dedup_reread(struct dedup *dedup, const struct hash *hashes, size_t count) {
    TRY(dedup_seek(dedup, hashes, count));
    return dedup_check_known(dedup, hashes, count);
}

/* Another pack's copy of a chunk is not the one that was checked. */
int dedup_trust(struct dedup *dedup, const struct manifest *manifest, const struct hash *hashes,
                size_t count) {
    CLEANUP(index_free) struct index named = {0};
    TRY(index_reserve(&named, manifest->pack_count));
    for (size_t i = 0; i < manifest->pack_count; i++)
        index_add(&named, &(struct location){.hash = pack_key(manifest->packs[i].id)});
    TRY(dedup_seek(dedup, hashes, count));

    LOCK_SCOPE(&dedup->lock);
    const struct old_pack *last = NULL;
    bool is_named = false;
    for (size_t i = 0; i < count; i++) {
        struct location *location = dedup_find_nth(dedup, hashes, count, i);
        const struct old_pack *old = pack_of(dedup, location);
        if (!old)
            continue;
        if (old != last)
            is_named = index_find(&named, pack_key(old->record.ref.id));
        last = old;
        location->checked |= is_named;
    }
    return 0;
}
