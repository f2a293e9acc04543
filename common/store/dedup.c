/* A pack is trusted or rejected as a whole, so whatever a snapshot names is whole, and the snapshot
 * can vouch for it. The stock's lock is never held across I/O. */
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
#define SCOUTED_PACKS_MAX 16384
#define SOUGHT_CHUNKS_MAX 1024 /* of a longer list, only the landmarks are looked up */

enum trust {
    TRUST_DOUBTED, /* must be rehashed first */
    TRUST_WHOLE,
    TRUST_NONE,
};

struct old_pack {
    struct pack_record record;
    _Atomic enum trust trust;
    pthread_mutex_t rehashing; /* held by the one thread that settles a doubt */
    uint64_t used_bytes;
};

struct stock {
    const struct store *store;
    struct census census;
    struct hints hints;
    struct scout scout;
    struct old_pack *packs; /* they never move, as one thread may add some while others use them */
    atomic_size_t pack_count;
    size_t pack_capacity;
    bool is_crowded; /* tables are loaded as they are needed, and not all at the start */
    bool rereads, drops_sparse;
    pthread_mutex_t lock; /* guards the rest, and each pack's used_bytes */
    struct index index;
    bool keeps_whole; /* stock_holds() has answered for the chunks in whole packs */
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
static struct old_pack *pack_of(const struct stock *stock, const struct location *location) {
    return location && location->pack < stock->pack_count ? &stock->packs[location->pack] : NULL;
}

/* Of two copies of a chunk the newer stays, unless the older is relied on already. */
static int index_pack(struct stock *stock, const struct pack *pack, uint32_t number) {
    LOCK_SCOPE(&stock->lock);
    struct index *index = &stock->index;
    size_t before = index->count;
    TRY(pack_index(pack, number, index));
    for (size_t i = 0; index->count - before < pack->count && i < pack->count; i++) {
        struct location *location = index_find(index, pack->entries[i].hash);
        const struct old_pack *other = pack_of(stock, location);
        if (other && !location->used && !(stock->keeps_whole && other->trust == TRUST_WHOLE) &&
            other->record.ref.created_ns < stock->packs[number].record.ref.created_ns)
            *location = pack_location(&pack->entries[i], number);
    }
    return 0;
}

/* For one thread at a time. */
static int load_pack(void *context, const struct pack_record *record) {
    struct stock *stock = context;
    uint32_t number = (uint32_t)stock->pack_count;
    if (number == stock->pack_capacity)
        return 0;
    AUTO_PACK struct pack pack = PACK_CLOSED;
    int result = pack_load(&pack, stock->store, &record->ref);
    if (result < 0)
        return result == -OUTCOME_RETRY ? result : 0;
    bool is_doubted = stock->rereads || pack.touched || !record->vouched;
    stock->packs[number] = (struct old_pack){*record, is_doubted ? TRUST_DOUBTED : TRUST_WHOLE,
                                             .rehashing = PTHREAD_MUTEX_INITIALIZER};
    stock->pack_count++;
    return index_pack(stock, &pack, number);
}

static int load_all_packs(struct stock *stock) {
    struct census *census = &stock->census;
    AUTO_FREE const struct pack_record **order = calloc(census->count + 1, sizeof(void *));
    if (!order)
        return fail_memory();
    size_t chunks = 0;
    for (size_t i = 0; i < census->count; i++) {
        order[i] = &census->records[i];
        chunks += census->records[i].ref.chunk_count;
    }
    qsort(order, census->count, sizeof(void *), compare_newness);
    TRY(index_reserve(&stock->index, chunks + chunks / 16)); /* with room for a few changes */
    for (size_t i = 0; i < census->count; i++)
        TRY(load_pack(stock, order[i]));
    return 0;
}

static int load_packs(struct stock *stock, const struct store_writer_options *options) {
    TRY(hints_start(&stock->hints, stock->store, options->replaces, &stock->census));
    /* Rewriting a pack that the collector could not then delete would only add to the store. */
    stock->drops_sparse = options->replaces && !stock->census.incomplete;
    stock->is_crowded = hints_are_open(&stock->hints);
    stock->pack_capacity = stock->is_crowded ? SCOUTED_PACKS_MAX : stock->census.count;
    stock->packs = malloc((stock->pack_capacity + 1) * sizeof *stock->packs);
    if (!stock->packs)
        return fail_memory();
    if (!stock->is_crowded)
        return load_all_packs(stock);
    /* Now, while the program still runs. */
    TRY(scout_snapshot(&stock->scout, options->follows));
    TRY(scout_snapshot(&stock->scout, options->replaces));
    return index_reserve(&stock->index, stock->index.count / 16);
}

int stock_new(const struct store *store, const struct store_writer_options *options,
              struct stock **ret_stock) {
    struct stock *stock = malloc(sizeof *stock);
    if (!stock)
        return fail_memory();
    *stock = (struct stock){.store = store,
                            .hints = HINTS_CLOSED,
                            .scout = {&stock->hints, &stock->census, load_pack, stock,
                                      .lock = PTHREAD_MUTEX_INITIALIZER},
                            .rereads = options->reread,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    int result = load_packs(stock, options);
    if (result < 0)
        stock_free(stock);
    else
        *ret_stock = stock;
    return result;
}

void stock_free(struct stock *stock) {
    if (!stock)
        return;
    scout_free(&stock->scout);
    hints_close(&stock->hints);
    census_free(&stock->census);
    index_free(&stock->index);
    free(stock->packs);
    free(stock);
}

const struct census *stock_census(const struct stock *stock) {
    return &stock->census;
}

struct hints *stock_hints(struct stock *stock) {
    return &stock->hints;
}

/* For a chunk in a pack that is not trusted, the hints may know a newer copy. */
static bool is_known(struct stock *stock, struct hash hash) {
    LOCK_SCOPE(&stock->lock);
    const struct location *location = index_find(&stock->index, hash);
    const struct old_pack *old = pack_of(stock, location);
    return old ? old->trust == TRUST_WHOLE : location || hash_is_of_zeros(hash);
}

/* In a crowded store, loads the table of the pack that has the chunk, if the hints know it. */
static int seek(struct stock *stock, struct hash hash) {
    return stock->is_crowded && !is_known(stock, hash) ? scout_chunk(&stock->scout, hash) : 0;
}

/* Growing step by step would take longer than all the look-ups. */
static int expect(struct stock *stock, size_t count) {
    LOCK_SCOPE(&stock->lock);
    if (count <= stock->index.capacity)
        return 0;
    hints_prefetch(&stock->hints);
    return index_reserve(&stock->index, count + count / 16);
}

static int seek_many(struct stock *stock, const struct hash *hashes, size_t count) {
    if (!stock->is_crowded)
        return 0;
    bool seeks_each = count <= SOUGHT_CHUNKS_MAX;
    if (!seeks_each)
        TRY(expect(stock, count));
    for (size_t i = 0; i < count; i++)
        if (seeks_each || hash_is_landmark(hashes[i]))
            TRY(seek(stock, hashes[i]));
    return 0;
}

static int settle_doubt(const struct stock *stock, struct old_pack *old) {
    LOCK_SCOPE(&old->rehashing);
    if (old->trust != TRUST_DOUBTED)
        return 0;
    AUTO_PACK struct pack pack = PACK_CLOSED;
    int result = pack_load(&pack, stock->store, &old->record.ref);
    if (result == 0)
        result = pack_scan(&pack, NULL, NULL);
    if (result == -OUTCOME_RETRY)
        return result;
    if (result == 0)
        pack_clear_doubt(&pack);
    old->trust = result == 0 ? TRUST_WHOLE : TRUST_NONE;
    return 0;
}

static uint64_t weight_of(const struct location *location) {
    return location_stored_size(location) + sizeof(struct pack_entry);
}

static void rely_on(struct stock *stock, struct location *location) {
    struct old_pack *old = pack_of(stock, location);
    if (old && !location->used)
        old->used_bytes += weight_of(location);
    location->used = true;
}

/* `location` is the chunk's place in an older pack, or NULL. */
static int promise(struct stock *stock, struct location *location, struct hash hash, size_t size) {
    struct location promised = {
        .hash = hash, .pack = PROMISED, .size = (uint32_t)size, .used = true};
    if (!location) {
        TRY(index_reserve(&stock->index, 1));
        location = index_add(&stock->index, &promised);
    } else if (location->used) {
        stock->packs[location->pack].used_bytes -= weight_of(location);
    }
    *location = promised;
    stock->promised_bytes += size;
    stock->undelivered++;
    return 0;
}

/* Less than half of it is needed, and it can be deleted once the replaced snapshot is gone. */
static bool is_sparse(const struct stock *stock, const struct old_pack *old) {
    return stock->drops_sparse && !old->record.shared && old->used_bytes < old->record.ref.size / 2;
}

/* Chunks are mostly asked for in the order in which they were written, which saves the search. */
static struct location *find_nth(struct stock *stock, const struct hash *hashes, size_t count,
                                 size_t n) {
    const struct index *index = &stock->index;
    if (stock->guess < index->count && hash_equal(index->locations[stock->guess].hash, hashes[n]))
        return &index->locations[stock->guess++];
    const size_t soon = n + INDEX_LOOKAHEAD, later = soon + INDEX_LOOKAHEAD;
    if (later < count) {
        index_prefetch(index, hashes[later]);
        index_prefetch_run(index, hashes[soon]);
    }
    struct location *location = index_find(index, hashes[n]);
    if (location)
        stock->guess = (size_t)(location - index->locations) + 1;
    return location;
}

/* Relies on each known chunk, for now whatever its pack, and promises the others. */
static int take_stock(struct stock *stock, const struct hash *hashes, size_t count,
                      bool *ret_missing) {
    LOCK_SCOPE(&stock->lock);
    for (size_t i = 0; i < count; i++) {
        struct location *location = find_nth(stock, hashes, count, i);
        ret_missing[i] = !location && !hash_is_of_zeros(hashes[i]);
        if (location)
            rely_on(stock, location);
        else if (ret_missing[i])
            TRY(promise(stock, NULL, hashes[i], CHUNK_SIZE));
    }
    return 0;
}

void stock_lacks(struct stock *stock, const struct hash *hashes, size_t count, bool *ret_lacking) {
    (void)seek_many(stock, hashes, count); /* at worst, more seems to be lacking */
    LOCK_SCOPE(&stock->lock);
    for (size_t i = 0; i < count; i++)
        ret_lacking[i] = !hash_is_of_zeros(hashes[i]) && !find_nth(stock, hashes, count, i);
}

void stock_holds(struct stock *stock, const struct hash *hashes, size_t count, bool *ret_held) {
    LOCK_SCOPE(&stock->lock);
    stock->keeps_whole = true;
    for (size_t i = 0; i < count; i++) {
        const struct old_pack *old = pack_of(stock, find_nth(stock, hashes, count, i));
        ret_held[i] =
            old ? old->trust == TRUST_WHOLE && !stock->drops_sparse : hash_is_of_zeros(hashes[i]);
    }
}

struct rehashing {
    struct stock *stock;
    atomic_size_t next;
};

static bool awaits_rehash(struct stock *stock, const struct old_pack *old) {
    LOCK_SCOPE(&stock->lock);
    return old->used_bytes && old->trust == TRUST_DOUBTED;
}

static int rehash_some(void *context, unsigned worker) {
    (void)worker;
    struct rehashing *job = context;
    struct stock *stock = job->stock;
    for (size_t i = job->next++; i < stock->pack_count; i = job->next++)
        if (awaits_rehash(stock, &stock->packs[i]))
            TRY(settle_doubt(stock, &stock->packs[i]));
    return 0;
}

static int settle_doubts(struct stock *stock) {
    unsigned doubted = 0;
    for (size_t i = 0; i < stock->pack_count; i++)
        doubted += awaits_rehash(stock, &stock->packs[i]);
    unsigned threads = MIN(cpu_count(), REHASH_THREADS_MAX);
    return run_parallel(MIN(doubted, threads), rehash_some, &(struct rehashing){.stock = stock});
}

/* Promises the chunks that lie in rejected packs, and in sparse ones if the disk has the room. */
static int leave_bad_packs(struct stock *stock, const struct hash *hashes, size_t count,
                           uint64_t room, bool *ret_missing) {
    LOCK_SCOPE(&stock->lock);
    uint64_t moving = 0;
    for (const struct old_pack *old = stock->packs; old < stock->packs + stock->pack_count; old++)
        if (old->trust == TRUST_NONE || is_sparse(stock, old))
            moving += old->used_bytes;
    if (stock->promised_bytes + moving > room)
        stock->drops_sparse = false;

    for (size_t i = 0; moving && i < count; i++) {
        struct location *location = find_nth(stock, hashes, count, i);
        const struct old_pack *old = pack_of(stock, location);
        if (old && (old->trust == TRUST_NONE || is_sparse(stock, old))) {
            TRY(promise(stock, location, hashes[i], CHUNK_SIZE));
            ret_missing[i] = true;
        }
    }
    return 0;
}

int stock_need(struct stock *stock, const struct hash *hashes, size_t count, uint64_t room,
               bool *ret_missing) {
    TRY(seek_many(stock, hashes, count));
    TRY(take_stock(stock, hashes, count, ret_missing));
    TRY(settle_doubts(stock));
    return leave_bad_packs(stock, hashes, count, room, ret_missing);
}

/* Sets *ret_doubted instead of answering, if the answer depends on that pack. */
static int try_use(struct stock *stock, struct hash hash, size_t size_to_promise,
                   struct old_pack **ret_doubted) {
    LOCK_SCOPE(&stock->lock);
    struct location *location = index_find(&stock->index, hash);
    struct old_pack *old = pack_of(stock, location);
    enum trust trust = old ? old->trust : TRUST_WHOLE;
    *ret_doubted = trust == TRUST_DOUBTED ? old : NULL;
    if (*ret_doubted)
        return 0;
    if (!location || trust == TRUST_NONE)
        return size_to_promise ? promise(stock, location, hash, size_to_promise) : 0;
    rely_on(stock, location);
    return 1;
}

int stock_claim(struct stock *stock, struct hash hash, size_t size) {
    if (hash_is_of_zeros(hash))
        return 1;
    TRY(seek(stock, hash));
    struct old_pack *doubted;
    for (;;) { /* another thread may meanwhile find a newer copy, in another doubted pack */
        int result = try_use(stock, hash, size, &doubted);
        if (!doubted)
            return result;
        TRY(settle_doubt(stock, doubted));
    }
}

int stock_use(struct stock *stock, struct hash hash) {
    return stock_claim(stock, hash, 0);
}

bool stock_covers(struct stock *stock, const struct hash *hashes, size_t count) {
    LOCK_SCOPE(&stock->lock);
    for (size_t i = 0; i < count; i++) {
        const struct location *location = find_nth(stock, hashes, count, i);
        if (location ? !location->used : !hash_is_of_zeros(hashes[i]))
            return false;
    }
    return true;
}

static struct old_pack *copy_location(struct stock *stock, struct hash hash,
                                      struct location *ret_location) {
    LOCK_SCOPE(&stock->lock);
    const struct location *location = index_find(&stock->index, hash);
    if (location)
        *ret_location = *location;
    return pack_of(stock, location);
}

int stock_read(void *stock, struct hash hash, void *buffer, size_t size) {
    TRY(seek(stock, hash));
    struct location location = {0};
    const struct old_pack *old = copy_location(stock, hash, &location);
    if (!old || location.size != size)
        return fail(OUTCOME_MISSING, "no older pack has the chunk");
    AUTO_PACK struct pack pack = PACK_CLOSED;
    TRY(pack_open(&pack, ((struct stock *)stock)->store, old->record.ref.id));
    return pack_read_chunk(&pack, &location, buffer);
}

void stock_deliver(struct stock *stock, const struct pack_entry *entries, size_t count) {
    LOCK_SCOPE(&stock->lock);
    for (size_t i = 0; i < count; i++) {
        struct location *location = index_find(&stock->index, entries[i].hash);
        if (location && location->pack == PROMISED) {
            location->pack = DELIVERED;
            stock->undelivered--;
        }
    }
}

uint64_t stock_promised_bytes(struct stock *stock) {
    LOCK_SCOPE(&stock->lock);
    return stock->promised_bytes;
}

static int move_out(struct stock *stock, const struct old_pack *old, chunk_visitor *write,
                    void *context) {
    AUTO_PACK struct pack pack = PACK_CLOSED;
    TRY(pack_load(&pack, stock->store, &old->record.ref));
    size_t moving = 0;
    for (size_t i = 0; i < pack.count; i++) {
        struct location *location = index_find(&stock->index, pack.entries[i].hash);
        if (pack_of(stock, location) == old && location->used) {
            TRY(promise(stock, location, location->hash, location->size));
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

int stock_tidy(struct stock *stock, chunk_visitor *write, void *context) {
    AUTO_FREE struct old_pack **minor = calloc(stock->pack_count + 1, sizeof(struct old_pack *));
    if (!minor)
        return fail_memory();
    size_t count = 0;
    for (struct old_pack *old = stock->packs; old < stock->packs + stock->pack_count; old++) {
        if (old->used_bytes && is_sparse(stock, old))
            TRY(move_out(stock, old, write, context));
        if (old->used_bytes && old->used_bytes < MINOR_USE)
            minor[count++] = old;
    }
    if (count <= MINOR_PACKS_MAX)
        return 0;
    qsort(minor, count, sizeof(struct old_pack *), compare_use);
    for (size_t i = 0; i < count - MINOR_PACKS_KEPT; i++)
        TRY(move_out(stock, minor[i], write, context));
    return 0;
}

int stock_list(const struct stock *stock, struct pack_ref **refs, size_t *count, size_t *capacity) {
    if (stock->undelivered)
        return fail(OUTCOME_FAILED, "%zu chunks of the snapshot were never written",
                    stock->undelivered);
    TRY(array_reserve(refs, capacity, *count + stock->pack_count, sizeof **refs));
    for (const struct old_pack *old = stock->packs; old < stock->packs + stock->pack_count; old++) {
        if (old->used_bytes && old->trust != TRUST_WHOLE)
            return fail(OUTCOME_DAMAGED, "the snapshot would rely on the damaged pack %s",
                        file_name(old->record.ref.id, PACK_SUFFIX).text);
        if (old->used_bytes)
            (*refs)[(*count)++] = old->record.ref;
    }
    return 0;
}
