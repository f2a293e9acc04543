/* A pack is trusted or rejected as a whole, so whatever a snapshot names is whole, and later
 * writers can trust it. The lock is never held across I/O. */
#include "common/store/dedup.h"

#include <stdatomic.h>

#include "common/base/failure.h"
#include "common/store/disk_index_lookup.h"

/* Values of location.pack for chunks that are in no older pack. */
#define PROMISED UINT32_MAX
#define DELIVERED (UINT32_MAX - 1)

/* A snapshot that takes little from each of too many packs merges the least used. */
#define MINOR_USE (32 * MIB)
#define MINOR_PACKS_MAX 64
#define MINOR_PACKS_KEPT 32

#define REHASH_THREADS_MAX 16

/* In a crowded store. */
#define LOOKED_UP_PACKS_MAX 16384
#define SOUGHT_CHUNKS_MAX 1024 /* of a longer list, only the sampled hashes are looked up */

enum trust {
    TRUST_SUSPECT, /* must be rehashed first */
    TRUST_WHOLE,
    TRUST_NONE,
};

struct old_pack {
    struct pack_record record;
    _Atomic enum trust trust;
    pthread_mutex_t rehashing; /* held by the one thread that rehashes it */
    uint64_t used_bytes;
};

struct dedup {
    const struct store *store;
    struct pack_refs pack_refs;
    struct disk_index disk_index;
    struct disk_index_lookup lookup;
    struct old_pack *packs; /* they never move, as one thread may add some while others use them */
    atomic_size_t pack_count;
    size_t pack_capacity;
    bool is_crowded; /* tables are loaded as they are needed, and not all at the start */
    bool rereads, drops_sparse;
    pthread_mutex_t lock; /* guards the rest, and each pack's used_bytes */
    struct index index;
    bool keeps_whole; /* dedup_holds() has answered for the chunks in whole packs */
    size_t guess;     /* the location after the last one found */
    uint64_t promised_bytes;
    size_t undelivered;
};

static int compare_newness(const void *left, const void *right) {
    uint64_t a = (*(const struct pack_record *const *)left)->ref.created_ns;
    uint64_t b = (*(const struct pack_record *const *)right)->ref.created_ns;
    return (a < b) - (a > b);
}

/* NULL for a chunk that is unknown, or that this writer writes. */
static struct old_pack *pack_of(const struct dedup *dedup, const struct location *location) {
    return location && location->pack < dedup->pack_count ? &dedup->packs[location->pack] : NULL;
}

/* Of two copies of a chunk the newer stays, unless the older is relied on already. */
static int index_pack(struct dedup *dedup, const struct pack *pack, uint32_t number) {
    LOCK_SCOPE(&dedup->lock);
    struct index *index = &dedup->index;
    size_t before = index->count;
    TRY(pack_index(pack, number, index));
    for (size_t i = 0; index->count - before < pack->count && i < pack->count; i++) {
        struct location *location = index_find(index, pack->entries[i].hash);
        const struct old_pack *other = pack_of(dedup, location);
        if (other && !location->used && !(dedup->keeps_whole && other->trust == TRUST_WHOLE) &&
            other->record.ref.created_ns < dedup->packs[number].record.ref.created_ns)
            *location = pack_location(&pack->entries[i], number);
    }
    return 0;
}

/* For one thread at a time. */
static int load_pack(void *context, const struct pack_record *record) {
    struct dedup *dedup = context;
    uint32_t number = (uint32_t)dedup->pack_count;
    if (number == dedup->pack_capacity)
        return 0;
    AUTO_PACK struct pack pack = PACK_CLOSED;
    int result = pack_load(&pack, dedup->store, &record->ref);
    if (result < 0)
        return result == -OUTCOME_RETRY ? result : 0;
    bool is_suspect = dedup->rereads || pack.touched || !record->trusted;
    dedup->packs[number] = (struct old_pack){*record, is_suspect ? TRUST_SUSPECT : TRUST_WHOLE,
                                             .rehashing = PTHREAD_MUTEX_INITIALIZER};
    dedup->pack_count++;
    return index_pack(dedup, &pack, number);
}

static int load_all_packs(struct dedup *dedup) {
    struct pack_refs *pack_refs = &dedup->pack_refs;
    AUTO_FREE const struct pack_record **order = calloc(pack_refs->count + 1, sizeof(void *));
    if (!order)
        return fail_memory();
    size_t chunks = 0;
    for (size_t i = 0; i < pack_refs->count; i++) {
        order[i] = &pack_refs->records[i];
        chunks += pack_refs->records[i].ref.chunk_count;
    }
    qsort(order, pack_refs->count, sizeof(void *), compare_newness);
    TRY(index_reserve(&dedup->index, chunks + chunks / 16)); /* and a few changes */
    for (size_t i = 0; i < pack_refs->count; i++)
        TRY(load_pack(dedup, order[i]));
    return 0;
}

static int load_packs(struct dedup *dedup, const struct store_writer_options *options) {
    TRY(disk_index_start(&dedup->disk_index, dedup->store, options->replaces, &dedup->pack_refs));
    /* Rewriting a pack that gc could not then delete would only add to the store. */
    dedup->drops_sparse = options->replaces && !dedup->pack_refs.incomplete;
    dedup->is_crowded = disk_index_is_open(&dedup->disk_index);
    dedup->pack_capacity = dedup->is_crowded ? LOOKED_UP_PACKS_MAX : dedup->pack_refs.count;
    dedup->packs = malloc((dedup->pack_capacity + 1) * sizeof *dedup->packs);
    if (!dedup->packs)
        return fail_memory();
    if (!dedup->is_crowded)
        return load_all_packs(dedup);
    /* Now, while the program still runs. */
    TRY(disk_index_lookup_snapshot(&dedup->lookup, options->follows));
    TRY(disk_index_lookup_snapshot(&dedup->lookup, options->replaces));
    return index_reserve(&dedup->index, dedup->index.count / 16);
}

int dedup_new(const struct store *store, const struct store_writer_options *options,
              struct dedup **ret_dedup) {
    struct dedup *dedup = malloc(sizeof *dedup);
    if (!dedup)
        return fail_memory();
    *dedup = (struct dedup){.store = store,
                            .disk_index = DISK_INDEX_CLOSED,
                            .lookup = {&dedup->disk_index, &dedup->pack_refs, load_pack, dedup,
                                       .lock = PTHREAD_MUTEX_INITIALIZER},
                            .rereads = options->reread,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    int result = load_packs(dedup, options);
    if (result < 0)
        dedup_free(dedup);
    else
        *ret_dedup = dedup;
    return result;
}

void dedup_free(struct dedup *dedup) {
    if (!dedup)
        return;
    disk_index_lookup_free(&dedup->lookup);
    disk_index_close(&dedup->disk_index);
    pack_refs_free(&dedup->pack_refs);
    index_free(&dedup->index);
    free(dedup->packs);
    free(dedup);
}

const struct pack_refs *dedup_pack_refs(const struct dedup *dedup) {
    return &dedup->pack_refs;
}

struct disk_index *dedup_disk_index(struct dedup *dedup) {
    return &dedup->disk_index;
}

/* For a chunk in a pack that is not trusted, the disk index may know a newer copy. */
static bool is_known(struct dedup *dedup, struct hash hash) {
    LOCK_SCOPE(&dedup->lock);
    const struct location *location = index_find(&dedup->index, hash);
    const struct old_pack *old = pack_of(dedup, location);
    return old ? old->trust == TRUST_WHOLE : location || hash_is_of_zeros(hash);
}

/* In a crowded store, loads the table of the pack that has the chunk, if the disk index knows
 * it. */
static int seek(struct dedup *dedup, struct hash hash) {
    return dedup->is_crowded && !is_known(dedup, hash)
               ? disk_index_lookup_chunk(&dedup->lookup, hash)
               : 0;
}

/* Growing step by step would take longer than all the look-ups. */
static int expect(struct dedup *dedup, size_t count) {
    LOCK_SCOPE(&dedup->lock);
    if (count <= dedup->index.capacity)
        return 0;
    disk_index_prefetch(&dedup->disk_index);
    return index_reserve(&dedup->index, count + count / 16);
}

static int seek_many(struct dedup *dedup, const struct hash *hashes, size_t count) {
    if (!dedup->is_crowded)
        return 0;
    bool seeks_each = count <= SOUGHT_CHUNKS_MAX;
    if (!seeks_each)
        TRY(expect(dedup, count));
    for (size_t i = 0; i < count; i++)
        if (seeks_each || hash_is_sampled(hashes[i]))
            TRY(seek(dedup, hashes[i]));
    return 0;
}

static int check_suspect(const struct dedup *dedup, struct old_pack *old) {
    LOCK_SCOPE(&old->rehashing);
    if (old->trust != TRUST_SUSPECT)
        return 0;
    AUTO_PACK struct pack pack = PACK_CLOSED;
    int result = pack_load(&pack, dedup->store, &old->record.ref);
    if (result == 0)
        result = pack_scan(&pack, NULL, NULL);
    if (result == -OUTCOME_RETRY)
        return result;
    if (result == 0)
        pack_clear_suspect(&pack);
    old->trust = result == 0 ? TRUST_WHOLE : TRUST_NONE;
    return 0;
}

static uint64_t weight_of(const struct location *location) {
    return location_stored_size(location) + sizeof(struct pack_entry);
}

static void rely_on(struct dedup *dedup, struct location *location) {
    struct old_pack *old = pack_of(dedup, location);
    if (old && !location->used)
        old->used_bytes += weight_of(location);
    location->used = true;
}

/* `location` is the chunk's place in an older pack, or NULL. */
static int promise(struct dedup *dedup, struct location *location, struct hash hash, size_t size) {
    struct location promised = {
        .hash = hash, .pack = PROMISED, .size = (uint32_t)size, .used = true};
    if (!location) {
        TRY(index_reserve(&dedup->index, 1));
        location = index_add(&dedup->index, &promised);
    } else if (location->used) {
        dedup->packs[location->pack].used_bytes -= weight_of(location);
    }
    *location = promised;
    dedup->promised_bytes += size;
    dedup->undelivered++;
    return 0;
}

/* Less than half of it is needed, and it can be deleted once the replaced snapshot is gone. */
static bool is_sparse(const struct dedup *dedup, const struct old_pack *old) {
    return dedup->drops_sparse && !old->record.shared && old->used_bytes < old->record.ref.size / 2;
}

/* Chunks are mostly asked for in the order in which they were written, which saves the search. */
static struct location *find_nth(struct dedup *dedup, const struct hash *hashes, size_t count,
                                 size_t n) {
    const struct index *index = &dedup->index;
    if (dedup->guess < index->count && hash_equal(index->locations[dedup->guess].hash, hashes[n]))
        return &index->locations[dedup->guess++];
    const size_t soon = n + INDEX_LOOKAHEAD, later = soon + INDEX_LOOKAHEAD;
    if (later < count) {
        index_prefetch(index, hashes[later]);
        index_prefetch_run(index, hashes[soon]);
    }
    struct location *location = index_find(index, hashes[n]);
    if (location)
        dedup->guess = (size_t)(location - index->locations) + 1;
    return location;
}

/* Relies on each known chunk, for now whatever its pack, and promises the others. */
static int read_existing(struct dedup *dedup, const struct hash *hashes, size_t count,
                         bool *ret_missing) {
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < count; i++) {
        struct location *location = find_nth(dedup, hashes, count, i);
        ret_missing[i] = !location && !hash_is_of_zeros(hashes[i]);
        if (location)
            rely_on(dedup, location);
        else if (ret_missing[i])
            TRY(promise(dedup, NULL, hashes[i], CHUNK_SIZE));
    }
    return 0;
}

void dedup_lacks(struct dedup *dedup, const struct hash *hashes, size_t count, bool *ret_lacking) {
    (void)seek_many(dedup, hashes, count); /* at worst, more seems to be lacking */
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < count; i++)
        ret_lacking[i] = !hash_is_of_zeros(hashes[i]) && !find_nth(dedup, hashes, count, i);
}

void dedup_holds(struct dedup *dedup, const struct hash *hashes, size_t count, bool *ret_held) {
    LOCK_SCOPE(&dedup->lock);
    dedup->keeps_whole = true;
    for (size_t i = 0; i < count; i++) {
        const struct old_pack *old = pack_of(dedup, find_nth(dedup, hashes, count, i));
        ret_held[i] =
            old ? old->trust == TRUST_WHOLE && !dedup->drops_sparse : hash_is_of_zeros(hashes[i]);
    }
}

static bool awaits_rehash(struct dedup *dedup, const struct old_pack *old) {
    LOCK_SCOPE(&dedup->lock);
    return old->used_bytes && old->trust == TRUST_SUSPECT;
}

static int rehash(void *context, size_t number) {
    struct dedup *dedup = context;
    struct old_pack *old = &dedup->packs[number];
    return awaits_rehash(dedup, old) ? check_suspect(dedup, old) : 0;
}

static int check_suspects(struct dedup *dedup) {
    unsigned suspect = 0;
    for (size_t i = 0; i < dedup->pack_count; i++)
        suspect += awaits_rehash(dedup, &dedup->packs[i]);
    unsigned threads = MIN(cpu_count(), REHASH_THREADS_MAX);
    return run_each(dedup->pack_count, MIN(suspect, threads), rehash, dedup);
}

/* Promises the chunks that lie in rejected packs, and in sparse ones if the disk has the space. */
static int leave_bad_packs(struct dedup *dedup, const struct hash *hashes, size_t count,
                           uint64_t space, bool *ret_missing) {
    LOCK_SCOPE(&dedup->lock);
    uint64_t moving = 0;
    for (const struct old_pack *old = dedup->packs; old < dedup->packs + dedup->pack_count; old++)
        if (old->trust == TRUST_NONE || is_sparse(dedup, old))
            moving += old->used_bytes;
    if (dedup->promised_bytes + moving > space)
        dedup->drops_sparse = false;

    for (size_t i = 0; moving && i < count; i++) {
        struct location *location = find_nth(dedup, hashes, count, i);
        const struct old_pack *old = pack_of(dedup, location);
        if (old && (old->trust == TRUST_NONE || is_sparse(dedup, old))) {
            TRY(promise(dedup, location, hashes[i], CHUNK_SIZE));
            ret_missing[i] = true;
        }
    }
    return 0;
}

int dedup_need(struct dedup *dedup, const struct hash *hashes, size_t count, uint64_t space,
               bool *ret_missing) {
    TRY(seek_many(dedup, hashes, count));
    TRY(read_existing(dedup, hashes, count, ret_missing));
    TRY(check_suspects(dedup));
    return leave_bad_packs(dedup, hashes, count, space, ret_missing);
}

/* Sets *ret_suspect instead of answering, if the answer depends on that pack. */
static int try_use(struct dedup *dedup, struct hash hash, size_t size_to_promise,
                   struct old_pack **ret_suspect) {
    LOCK_SCOPE(&dedup->lock);
    struct location *location = index_find(&dedup->index, hash);
    struct old_pack *old = pack_of(dedup, location);
    enum trust trust = old ? old->trust : TRUST_WHOLE;
    *ret_suspect = trust == TRUST_SUSPECT ? old : NULL;
    if (*ret_suspect)
        return 0;
    if (!location || trust == TRUST_NONE)
        return size_to_promise ? promise(dedup, location, hash, size_to_promise) : 0;
    rely_on(dedup, location);
    return 1;
}

int dedup_claim(struct dedup *dedup, struct hash hash, size_t size) {
    if (hash_is_of_zeros(hash))
        return 1;
    TRY(seek(dedup, hash));
    struct old_pack *suspect;
    for (;;) { /* another thread may meanwhile find a newer copy, in another suspect pack */
        int result = try_use(dedup, hash, size, &suspect);
        if (!suspect)
            return result;
        TRY(check_suspect(dedup, suspect));
    }
}

bool dedup_covers(struct dedup *dedup, const struct hash *hashes, size_t count) {
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < count; i++) {
        const struct location *location = find_nth(dedup, hashes, count, i);
        if (location ? !location->used : !hash_is_of_zeros(hashes[i]))
            return false;
    }
    return true;
}

static struct old_pack *copy_location(struct dedup *dedup, struct hash hash,
                                      struct location *ret_location) {
    LOCK_SCOPE(&dedup->lock);
    const struct location *location = index_find(&dedup->index, hash);
    if (location)
        *ret_location = *location;
    return pack_of(dedup, location);
}

int dedup_read(void *dedup, struct hash hash, void *buffer, size_t size) {
    TRY(seek(dedup, hash));
    struct location location = {0};
    const struct old_pack *old = copy_location(dedup, hash, &location);
    if (!old || location.size != size)
        return fail(OUTCOME_MISSING, "no older pack has the chunk");
    AUTO_PACK struct pack pack = PACK_CLOSED;
    TRY(pack_open(&pack, ((struct dedup *)dedup)->store, old->record.ref.id));
    return pack_read_chunk(&pack, &location, buffer);
}

void dedup_deliver(struct dedup *dedup, const struct pack_entry *entries, size_t count) {
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < count; i++) {
        struct location *location = index_find(&dedup->index, entries[i].hash);
        if (location && location->pack == PROMISED) {
            location->pack = DELIVERED;
            dedup->undelivered--;
        }
    }
}

uint64_t dedup_promised_bytes(struct dedup *dedup) {
    LOCK_SCOPE(&dedup->lock);
    return dedup->promised_bytes;
}

static int move_out(struct dedup *dedup, const struct old_pack *old, chunk_visitor *write,
                    void *context) {
    AUTO_PACK struct pack pack = PACK_CLOSED;
    TRY(pack_load(&pack, dedup->store, &old->record.ref));
    size_t moving = 0;
    for (size_t i = 0; i < pack.count; i++) {
        struct location *location = index_find(&dedup->index, pack.entries[i].hash);
        if (pack_of(dedup, location) == old && location->used) {
            TRY(promise(dedup, location, location->hash, location->size));
            pack.entries[moving++] = pack.entries[i];
        }
    }
    pack.count = moving;
    return pack_scan(&pack, write, context);
}

static int compare_use(const void *left, const void *right) {
    uint64_t a = (*(struct old_pack *const *)left)->used_bytes;
    uint64_t b = (*(struct old_pack *const *)right)->used_bytes;
    return (a > b) - (a < b);
}

int dedup_tidy(struct dedup *dedup, chunk_visitor *write, void *context) {
    AUTO_FREE struct old_pack **minor = calloc(dedup->pack_count + 1, sizeof(struct old_pack *));
    if (!minor)
        return fail_memory();
    size_t count = 0;
    for (struct old_pack *old = dedup->packs; old < dedup->packs + dedup->pack_count; old++) {
        if (old->used_bytes && is_sparse(dedup, old))
            TRY(move_out(dedup, old, write, context));
        if (old->used_bytes && old->used_bytes < MINOR_USE)
            minor[count++] = old;
    }
    if (count <= MINOR_PACKS_MAX)
        return 0;
    qsort(minor, count, sizeof(struct old_pack *), compare_use);
    for (size_t i = 0; i < count - MINOR_PACKS_KEPT; i++)
        TRY(move_out(dedup, minor[i], write, context));
    return 0;
}

int dedup_list(const struct dedup *dedup, struct pack_ref **refs, size_t *count, size_t *capacity) {
    if (dedup->undelivered)
        return fail(OUTCOME_FAILED, "%zu chunks of the snapshot were never written",
                    dedup->undelivered);
    TRY(array_reserve(refs, capacity, *count + dedup->pack_count, sizeof **refs));
    for (const struct old_pack *old = dedup->packs; old < dedup->packs + dedup->pack_count; old++) {
        if (old->used_bytes && old->trust != TRUST_WHOLE)
            return fail(OUTCOME_DAMAGED, "the snapshot would rely on the damaged pack %s",
                        file_name(old->record.ref.id, PACK_SUFFIX).text);
        if (old->used_bytes)
            (*refs)[(*count)++] = old->record.ref;
    }
    return 0;
}
