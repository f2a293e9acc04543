/* A pack in which any damage is found is rejected as a whole, so later writers can trust what a
 * snapshot names as far as its writer did. */
#include "common/base/failure.h"
#include "common/store/dedup_internal.h"

/* Values of location.pack for chunks that are in no older pack. */
#define PROMISED UINT32_MAX
#define DELIVERED (UINT32_MAX - 1)

/* In a crowded store. */
#define LOOKED_UP_PACKS_MAX 16384
#define SOUGHT_CHUNKS_MAX 1024 /* of a longer list, only the sampled hashes are looked up */

static int newest_first(const void *left, const void *right) {
    const struct pack_ref *a = left, *b = right;
    return (a->created_ns < b->created_ns) - (a->created_ns > b->created_ns);
}

static int compare_newness(const void *left, const void *right) {
    return newest_first(&(*(const struct pack_record *const *)left)->ref,
                        &(*(const struct pack_record *const *)right)->ref);
}

/* Of two copies of a chunk the newer stays, unless the older is relied on already. A reader
 * would take the newer all the same, so a writer that rereads must then check that pack. */
static int index_pack(struct dedup *dedup, const struct pack *pack, uint32_t number) {
    LOCK_SCOPE(&dedup->lock);
    struct index *index = &dedup->index;
    size_t before = index->count;
    TRY(pack_index(pack, number, index));
    for (size_t i = 0; index->count - before < pack->count && i < pack->count; i++) {
        struct location *location = index_find(index, pack->entries[i].hash);
        const struct old_pack *other = pack_of(dedup, location);
        if (!other || other->record.ref.created_ns >= dedup->packs[number].record.ref.created_ns)
            continue;
        if (!location->used && !(dedup->keeps_whole && other->trust == TRUST_WHOLE))
            *location = pack_location(&pack->entries[i], number);
        else if (dedup->options.reread)
            dedup->packs[number].trust = TRUST_SUSPECT;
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
    bool is_suspect = pack.touched || !record->trusted;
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
    dedup->drops_sparse = options->replaces;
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
                            .options = *options,
                            .disk_index = DISK_INDEX_CLOSED,
                            .lookup = {&dedup->disk_index, &dedup->pack_refs, load_pack, dedup,
                                       .lock = PTHREAD_MUTEX_INITIALIZER},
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

int dedup_follow(struct dedup *dedup, const char *id) {
    return dedup->is_crowded ? disk_index_lookup_snapshot(&dedup->lookup, id) : 0;
}

/* For a chunk in a pack that is not trusted, the disk index may know a newer copy. */
static bool is_known(struct dedup *dedup, struct hash hash) {
    LOCK_SCOPE(&dedup->lock);
    const struct location *location = index_find(&dedup->index, hash);
    const struct old_pack *old = pack_of(dedup, location);
    return old ? old->trust == TRUST_WHOLE : location || hash_is_of_zeros(hash);
}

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

int dedup_seek(struct dedup *dedup, const struct hash *hashes, size_t count) {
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

static void rely_on(struct dedup *dedup, struct location *location) {
    struct old_pack *old = pack_of(dedup, location);
    if (old && !location->used)
        old->used_bytes += pack_bytes_of(location);
    if (old && !old->is_wanted)
        old->is_wanted = true;
    location->used = true;
}

int dedup_promise(struct dedup *dedup, struct location *location, struct hash hash, size_t size) {
    struct location promised = {
        .hash = hash, .pack = PROMISED, .size = (uint32_t)size, .used = true};
    if (!location) {
        TRY(index_reserve(&dedup->index, 1));
        location = index_add(&dedup->index, &promised);
    } else if (location->used) {
        dedup->packs[location->pack].used_bytes -= pack_bytes_of(location);
    }
    *location = promised;
    dedup->promised_bytes += size;
    dedup->undelivered++;
    return 0;
}

/* Chunks are mostly asked for in the order in which they were written, which saves the search. */
struct location *dedup_find_nth(struct dedup *dedup, const struct hash *hashes, size_t count,
                                size_t n) {
    const struct index *index = &dedup->index;
    if (hash_is_of_zeros(hashes[n])) /* most of a server's memory, and in no pack */
        return NULL;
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
        struct location *location = dedup_find_nth(dedup, hashes, count, i);
        ret_missing[i] = !location && !hash_is_of_zeros(hashes[i]);
        if (location)
            rely_on(dedup, location);
        else if (ret_missing[i])
            TRY(dedup_promise(dedup, NULL, hashes[i], CHUNK_SIZE));
    }
    return 0;
}

void dedup_lacks(struct dedup *dedup, const struct hash *hashes, size_t count, bool *ret_lacking) {
    (void)dedup_seek(dedup, hashes, count); /* at worst, more seems to be lacking */
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < count; i++) {
        const struct location *location = dedup_find_nth(dedup, hashes, count, i);
        const struct old_pack *old = pack_of(dedup, location);
        ret_lacking[i] = location ? old && old->trust == TRUST_NONE : !hash_is_of_zeros(hashes[i]);
    }
}

void dedup_holds(struct dedup *dedup, const struct hash *hashes, size_t count, bool *ret_held) {
    LOCK_SCOPE(&dedup->lock);
    dedup->keeps_whole = true;
    for (size_t i = 0; i < count; i++) {
        const struct old_pack *old = pack_of(dedup, dedup_find_nth(dedup, hashes, count, i));
        ret_held[i] =
            old ? old->trust == TRUST_WHOLE && !dedup->drops_sparse : hash_is_of_zeros(hashes[i]);
    }
}

/* Promises the chunks that lie in rejected packs, and in sparse ones if the disk has the space. */
static int leave_bad_packs(struct dedup *dedup, const struct hash *hashes, size_t count,
                           uint64_t space, bool *ret_missing) {
    LOCK_SCOPE(&dedup->lock);
    uint64_t moving = 0;
    for (const struct old_pack *old = dedup->packs; old < dedup->packs + dedup->pack_count; old++)
        if (old->trust == TRUST_NONE || goes_with_replaced(dedup, old))
            moving += old->used_bytes;
    if (dedup->promised_bytes + moving > space)
        dedup->drops_sparse = false;

    for (size_t i = 0; moving && i < count; i++) {
        struct location *location = dedup_find_nth(dedup, hashes, count, i);
        const struct old_pack *old = pack_of(dedup, location);
        if (old && (old->trust == TRUST_NONE || goes_with_replaced(dedup, old))) {
            TRY(dedup_promise(dedup, location, hashes[i], CHUNK_SIZE));
            ret_missing[i] = true;
        }
    }
    return 0;
}

int dedup_need(struct dedup *dedup, const struct hash *hashes, size_t count, uint64_t space,
               bool *ret_missing) {
    TRY(dedup_seek(dedup, hashes, count));
    TRY(read_existing(dedup, hashes, count, ret_missing));
    TRY(dedup_check_known(dedup, hashes, count));
    return leave_bad_packs(dedup, hashes, count, space, ret_missing);
}

/* Sets *ret_unchecked instead of answering, if the answer depends on reading that. */
static int try_use(struct dedup *dedup, struct hash hash, size_t size_to_promise,
                   struct location *ret_unchecked) {
    LOCK_SCOPE(&dedup->lock);
    struct location *location = index_find(&dedup->index, hash);
    const struct old_pack *old = pack_of(dedup, location);
    if (old && dedup_must_check(dedup, location)) {
        *ret_unchecked = *location;
        return 0;
    }
    if (!location || (old && old->trust == TRUST_NONE))
        return size_to_promise ? dedup_promise(dedup, location, hash, size_to_promise) : 0;
    rely_on(dedup, location);
    return 1;
}

int dedup_claim(struct dedup *dedup, struct hash hash, size_t size) {
    if (hash_is_of_zeros(hash))
        return 1;
    TRY(seek(dedup, hash));
    for (;;) { /* another thread may meanwhile find a newer copy, in another pack */
        struct location unchecked = {0};
        int result = try_use(dedup, hash, size, &unchecked);
        if (!unchecked.size)
            return result;
        TRY(dedup_check_one(dedup, &unchecked));
    }
}

bool dedup_covers(struct dedup *dedup, const struct hash *hashes, size_t count) {
    LOCK_SCOPE(&dedup->lock);
    for (size_t i = 0; i < count; i++) {
        const struct location *location = dedup_find_nth(dedup, hashes, count, i);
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

int dedup_check_delivered(const struct dedup *dedup) {
    if (dedup->undelivered)
        return fail(OUTCOME_FAILED, "%zu chunks of the snapshot were never written",
                    dedup->undelivered);
    return 0;
}

int dedup_list(const struct dedup *dedup, struct pack_ref **refs, size_t *count, size_t *capacity) {
    size_t first = *count;
    TRY(array_reserve(refs, capacity, first + dedup->pack_count + 1, sizeof **refs));
    for (const struct old_pack *old = dedup->packs; old < dedup->packs + dedup->pack_count; old++) {
        if (old->used_bytes && old->trust != TRUST_WHOLE)
            return fail(OUTCOME_DAMAGED, "the snapshot would rely on the damaged pack %s",
                        file_name(old->record.ref.id, PACK_SUFFIX).text);
        if (old->used_bytes)
            (*refs)[(*count)++] = old->record.ref;
    }
    qsort(*refs + first, *count - first, sizeof **refs, newest_first);
    return 0;
}
