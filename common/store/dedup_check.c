/* Reads what a writer is about to rely on: suspect packs in full, and if it rereads, each chunk. */
#include "common/base/failure.h"
#include "common/store/dedup_internal.h"

#define SHARE 256 /* neighbours go to one thread, which keeps reads from a disk in order */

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

static void mark_checked(struct dedup *dedup, const struct location *locations, size_t count) {
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < count; i++) {
        struct location *found = index_find(&dedup->index, locations[i].hash);
        found->checked |= found->pack == locations[i].pack;
    }
}

static int reread(struct dedup *dedup, const struct location *locations, size_t count) {
    AUTO_FREE void *buffer = malloc(CHUNK_SIZE);
    AUTO_PACK struct pack pack = PACK_CLOSED;
    if (!buffer)
        return fail_memory();
    for (const struct location *location = locations; location < locations + count; location++) {
        struct old_pack *old = pack_of(dedup, location);
        if (old->trust == TRUST_NONE)
            continue;
        int result = 0;
        if (pack.fd < 0 || pack.id != old->record.ref.id) {
            pack_close(&pack);
            result = pack_open(&pack, dedup->store, old->record.ref.id);
        }
        if (result == 0)
            result = pack_read_chunk(&pack, location, buffer);
        if (result == -OUTCOME_RETRY)
            return result;
        if (result < 0)
            old->trust = TRUST_NONE;
        TRY(report(dedup, location->size));
    }
    mark_checked(dedup, locations, count);
    return 0;
}

int dedup_check_one(struct dedup *dedup, const struct location *location) {
    struct old_pack *old = pack_of(dedup, location);
    TRY(check_suspect(dedup, old));
    return old->is_rehashed ? 0 : reread(dedup, location, 1);
}

struct checking {
    struct dedup *dedup;
    struct index unread;
};

static void checking_free(struct checking *job) {
    index_free(&job->unread);
}

static int list_unread(struct checking *job, const struct hash *hashes, size_t count) {
    struct dedup *dedup = job->dedup;
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < count; i++) {
        const struct location *location = dedup_find_nth(dedup, hashes, count, i);
        if (!dedup_must_check(dedup, location))
            continue;
        struct old_pack *old = pack_of(dedup, location);
        old->is_wanted = true;
        if (old->trust == TRUST_SUSPECT)
            continue;
        TRY(index_reserve(&job->unread, 1));
        index_add(&job->unread, location);
    }
    return 0;
}

static bool awaits_rehash(const struct old_pack *old) {
    return old->is_wanted && old->trust == TRUST_SUSPECT;
}

static int rehash_if_wanted(void *context, size_t number) {
    struct dedup *dedup = context;
    return awaits_rehash(&dedup->packs[number]) ? check_suspect(dedup, &dedup->packs[number]) : 0;
}

static int reread_share(void *context, size_t number) {
    const struct checking *job = context;
    size_t first = number * SHARE;
    return reread(job->dedup, job->unread.locations + first, MIN(SHARE, job->unread.count - first));
}

static unsigned threads_for(size_t count) {
    return count > 1 ? (unsigned)MIN(count, MIN(cpu_count(), DEDUP_THREADS_MAX)) : 1;
}

int dedup_check_known(struct dedup *dedup, const struct hash *hashes, size_t count) {
    CLEANUP(checking_free) struct checking job = {.dedup = dedup};
    if (dedup->options.reread)
        TRY(list_unread(&job, hashes, count));
    size_t suspect = 0, shares = howmany(job.unread.count, SHARE);
    for (size_t i = 0; i < dedup->pack_count; i++)
        suspect += awaits_rehash(&dedup->packs[i]);
    TRY(run_each(dedup->pack_count, threads_for(suspect), rehash_if_wanted, dedup));
    return run_each(shares, threads_for(shares), reread_share, &job);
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
