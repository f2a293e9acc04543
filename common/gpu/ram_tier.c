#include "common/gpu/ram_tier.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "common/base/host_limits.h"
#include "common/base/util.h"

#define PIECE_SIZE (64 * MIB)
#define UNPLACED UINT32_MAX /* for location.pack, which otherwise numbers a piece */

struct tier_piece {
    unsigned char *bytes;
    size_t size;
};

static void free_piece(struct tier *tier, const struct tier_piece *piece) {
    (void)munmap(piece->bytes, piece->size);
    tier->bytes -= piece->size;
}

void tier_free(struct tier *tier) {
    while (tier->count)
        free_piece(tier, &tier->pieces[--tier->count]);
    free(TAKE(tier->pieces));
    tier->capacity = 0;
    index_free(&tier->index);
}

static struct location *find(const struct tier *tier, struct hash hash) {
    struct location *location = index_find(&tier->index, hash);
    return location && location->pack != UNPLACED ? location : NULL;
}

/* Takes whole huge pages, as many as there are up to `most`; none if that is less than `least`. */
static uint64_t take_space(struct tier_space *space, uint64_t least, uint64_t most) {
    uint64_t left = space->bytes, taken;
    do
        taken = MIN(left / HUGE_PAGE * HUGE_PAGE, most);
    while (taken >= least && !atomic_compare_exchange_weak(&space->bytes, &left, left - taken));
    return taken >= least ? taken : 0;
}

/* Frees the pieces that are mostly dead, or that there is no space for, and forgets dead chunks. */
static int prune(struct tier *tier, const struct chunk_list *chunks, struct tier_space *space) {
    AUTO_FREE struct {
        uint64_t live_bytes;
        uint32_t number;
    } *fates = calloc(tier->count + 1, sizeof *fates);
    if (!fates)
        return fail_memory();
    for (size_t i = 0; i < chunks->count; i++) {
        if (i + INDEX_LOOKAHEAD < chunks->count)
            index_prefetch(&tier->index, chunks->hashes[i + INDEX_LOOKAHEAD]);
        struct location *location = find(tier, chunks->hashes[i]);
        if (location && !location->used)
            fates[location->pack].live_bytes += location_stored_size(location);
        if (location)
            location->used = true;
    }
    uint32_t kept = 0;
    for (size_t i = 0; i < tier->count; i++) {
        struct tier_piece piece = tier->pieces[i];
        bool stays =
            fates[i].live_bytes >= piece.size / 2 && take_space(space, piece.size, piece.size);
        fates[i].number = stays ? kept : UNPLACED;
        if (stays)
            tier->pieces[kept++] = piece;
        else
            free_piece(tier, &piece);
    }
    tier->count = kept;

    CLEANUP(index_free) struct index old = tier->index;
    tier->index = (struct index){0};
    TRY(index_reserve(&tier->index, chunks->count));
    for (struct location *location = old.locations; location < old.locations + old.count;
         location++) {
        location->pack = location->used ? fates[location->pack].number : UNPLACED;
        location->used = false;
        if (location->pack != UNPLACED)
            index_add(&tier->index, location);
    }
    return 0;
}

struct filling {
    struct tier *tier;
    const struct workspace *workspace;
    struct tier_space *space;
    pthread_mutex_t lock; /* for the list of pieces */
};

/* The piece that one thread is filling. */
struct open_piece {
    uint32_t number;
    unsigned char *bytes;
    size_t size, used;
};

static int list_piece(struct filling *filling, struct open_piece *piece) {
    struct tier *tier = filling->tier;
    LOCK_SCOPE(&filling->lock);
    TRY(array_reserve(&tier->pieces, &tier->capacity, tier->count + 1, sizeof *tier->pieces));
    TRY(workspace_map(filling->workspace, piece->size, &piece->bytes));
    piece->number = (uint32_t)tier->count++;
    return 0;
}

static void close_piece(struct filling *filling, struct open_piece *piece) {
    size_t size = round_up(piece->used, HUGE_PAGE);
    filling->space->bytes += piece->size - size;
    if (piece->bytes) {
        if (size < piece->size)
            (void)munmap(piece->bytes + size, piece->size - size);
        struct rlimit locked; /* if that has a limit, it is for the program to use */
        if (getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur == RLIM_INFINITY)
            (void)mlock(piece->bytes, size);
        LOCK_SCOPE(&filling->lock);
        filling->tier->pieces[piece->number] =
            (struct tier_piece){.bytes = piece->bytes, .size = size};
        filling->tier->bytes += size;
    }
    *piece = (struct open_piece){0};
}

static int add_chunks(struct sink *sink, void **state, const struct hash *hashes,
                      const struct packed *chunks, size_t count) {
    struct filling *filling = sink->context;
    struct open_piece *piece = *state ? *state : (*state = calloc(1, sizeof *piece));
    if (!piece)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        if (!piece->bytes || piece->used + chunks[i].size > piece->size) {
            close_piece(filling, piece);
            if (memory_available() < filling->space->headroom_bytes ||
                !(piece->size = take_space(filling->space, HUGE_PAGE, PIECE_SIZE)))
                return 1;
            TRY(list_piece(filling, piece));
        }
        memcpy(piece->bytes + piece->used, chunks[i].bytes, chunks[i].size);
        struct location *location = index_find(&filling->tier->index, hashes[i]);
        location->pack = piece->number;
        location->offset = (uint32_t)piece->used;
        location->codec = (uint8_t)chunks[i].codec;
        location->coded_size = (uint16_t)chunks[i].size;
        piece->used += chunks[i].size;
    }
    return 0;
}

static int finish_piece(struct sink *sink, void *piece) {
    if (piece)
        close_piece(sink->context, piece);
    free(piece);
    return 0;
}

int tier_keep(struct tier *tier, struct workspace *workspace, const struct chunk_list *chunks,
              struct tier_space *space, struct progress *progress) {
    CLEANUP(chunk_list_free) struct chunk_list lacking = {0};
    TRY(prune(tier, chunks, space));
    TRY(chunk_list_reserve(&lacking, chunks->count));
    for (size_t i = 0; i < chunks->count; i++) {
        struct location wanted = {.hash = chunks->hashes[i], .pack = UNPLACED, .size = CHUNK_SIZE};
        size_t known = tier->index.count;
        if (!hash_is_of_zeros(wanted.hash))
            index_add(&tier->index, &wanted);
        if (tier->index.count > known)
            chunk_list_add(&lacking, chunks->addresses[i], wanted.hash);
    }
    struct filling filling = {tier, workspace, space, PTHREAD_MUTEX_INITIALIZER};
    return pipeline_drain(workspace, &lacking,
                          &(struct sink){add_chunks, finish_piece, &filling, .floats_min = 0},
                          progress);
}

struct loading {
    const struct tier *tier;
    struct snapshot *snapshot;
};

static int read_chunks(void *context, const struct hash *hashes, size_t count, void *buffer,
                       struct packed *ret_chunks) {
    const struct loading *loading = context;
    const struct tier *tier = loading->tier;
    for (size_t i = 0; i < count; i++)
        index_prefetch(&tier->index, hashes[i]);
    for (size_t i = 0, run; i < count; i += MAX(run, 1)) {
        void *place = (char *)buffer + i * CHUNK_SIZE;
        const struct location *location = find(tier, hashes[i]);
        for (run = 0; !location && i + run < count && !find(tier, hashes[i + run]);)
            run++;
        if (!location) {
            TRY(snapshot_read_unchecked(loading->snapshot, hashes + i, run, place, ret_chunks + i));
            continue;
        }
        ret_chunks[i] = (struct packed){place, location_stored_size(location), location->codec};
        memcpy(place, tier->pieces[location->pack].bytes + location->offset, ret_chunks[i].size);
    }
    return 0;
}

int tier_load(const struct tier *tier, struct workspace *workspace, const struct chunk_list *chunks,
              struct snapshot *snapshot, struct progress *progress) {
    return pipeline_fill(workspace, chunks,
                         &(struct source){read_chunks, &(struct loading){tier, snapshot}, false},
                         progress);
}
