#include "common/gpu/tier.h"

#include <sys/mman.h>

#include "common/base/numa.h"
#include "common/base/util.h"

#define PIECE_SIZE (128 * MIB) /* one is registered while the GPU reads another */
#define UNPLACED UINT32_MAX    /* for location.pack, which otherwise numbers a piece */
#define PINNERS 4
#define JOBS_MAX (STAGING_SIZE / sizeof(struct floats_job))

struct tier_piece {
    unsigned char *bytes;
    size_t size;
    bool is_pinned;
    CUdeviceptr on_device; /* 0 unless the GPU can read it */
};

void tier_unpin(struct tier *tier, bool context_lives) {
    for (struct tier_piece *piece = tier->pieces; piece < tier->pieces + tier->count; piece++) {
        if (piece->is_pinned)
            piece->is_pinned = context_lives && driver.cuMemHostUnregister(piece->bytes);
        piece->on_device = 0;
    }
}

/* Pages that the driver still takes for pinned must not be handed out again. */
static void free_piece(struct tier *tier, const struct tier_piece *piece) {
    if (!piece->is_pinned)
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

static struct location *find_nth(const struct tier *tier, const struct chunk_list *chunks,
                                 size_t n) {
    if (n + INDEX_LOOKAHEAD < chunks->count)
        index_prefetch(&tier->index, chunks->hashes[n + INDEX_LOOKAHEAD]);
    struct location *location = index_find(&tier->index, chunks->hashes[n]);
    return location && location->pack != UNPLACED ? location : NULL;
}

/* Takes whole huge pages, as many as there are up to `most`; none if that is less than `least`. */
static uint64_t take_room(_Atomic uint64_t *room, uint64_t least, uint64_t most) {
    uint64_t left = *room, taken;
    do
        taken = MIN(left / HUGE_PAGE * HUGE_PAGE, most);
    while (taken >= least && !atomic_compare_exchange_weak(room, &left, left - taken));
    return taken >= least ? taken : 0;
}

/* Frees the pieces that are mostly dead, or that there is no room for, and forgets dead chunks. */
static int prune(struct tier *tier, const struct chunk_list *chunks, _Atomic uint64_t *room) {
    AUTO_FREE struct {
        uint64_t live_bytes;
        uint32_t number;
    } *fates = calloc(tier->count + 1, sizeof *fates);
    if (!fates)
        return fail_memory();
    for (size_t i = 0; i < chunks->count; i++) {
        struct location *location = find_nth(tier, chunks, i);
        if (location && !location->used)
            fates[location->pack].live_bytes += location_stored_size(location);
        if (location)
            location->used = true;
    }
    uint32_t kept = 0;
    for (size_t i = 0; i < tier->count; i++) {
        struct tier_piece piece = tier->pieces[i];
        bool stays =
            fates[i].live_bytes >= piece.size / 2 && take_room(room, piece.size, piece.size);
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
    _Atomic uint64_t *room;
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
    *filling->room += piece->size - size;
    if (piece->bytes) {
        if (size < piece->size)
            (void)munmap(piece->bytes + size, piece->size - size);
        (void)mlock(piece->bytes, size); /* as far as the limit on locked memory allows */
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
        if (piece->used + chunks[i].size > piece->size) {
            close_piece(filling, piece);
            if (!(piece->size = take_room(filling->room, HUGE_PAGE, PIECE_SIZE)))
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
              _Atomic uint64_t *room, struct progress *progress) {
    CLEANUP(chunk_list_free) struct chunk_list lacking = {0};
    tier_unpin(tier, true);
    TRY(prune(tier, chunks, room));
    TRY(chunk_list_reserve(&lacking, chunks->count));
    for (size_t i = 0; i < chunks->count; i++) {
        struct location wanted = {.hash = chunks->hashes[i], .pack = UNPLACED, .size = CHUNK_SIZE};
        size_t known = tier->index.count;
        if (!hash_is_of_zeros(wanted.hash))
            index_add(&tier->index, &wanted);
        if (tier->index.count > known)
            chunk_list_add(&lacking, chunks->addresses[i], wanted.hash);
    }
    struct filling filling = {tier, workspace, room, PTHREAD_MUTEX_INITIALIZER};
    return pipeline_drain(workspace, &lacking,
                          &(struct sink){add_chunks, finish_piece, &filling, .codes_floats = true},
                          progress);
}

/* Staging holds a job for each chunk, in order of piece. Until its piece is pinned, `coded` is an
 * offset in that. */
struct loading {
    struct tier *tier;
    const struct workspace *workspace;
    struct progress *progress;
    size_t *starts; /* of each piece's jobs, and then their end */
    atomic_size_t next;
};

static void plan_jobs(struct loading *loading, const struct chunk_list *chunks,
                      const struct location **found) {
    const struct tier *tier = loading->tier;
    struct floats_job *jobs = (struct floats_job *)loading->workspace->staging;
    for (size_t i = 0; i < chunks->count; i++)
        if ((found[i] = find_nth(tier, chunks, i)))
            loading->starts[found[i]->pack]++;
    for (size_t i = 1; i <= tier->count; i++)
        loading->starts[i] += loading->starts[i - 1];
    for (size_t i = chunks->count; i-- > 0;)
        if (found[i])
            jobs[--loading->starts[found[i]->pack]] = (struct floats_job){
                chunks->addresses[i], found[i]->offset, location_stored_size(found[i])};
}

static bool pin(struct tier_piece *piece) {
    if (!piece->is_pinned &&
        !driver.cuMemHostRegister_v2(piece->bytes, piece->size, CU_MEMHOSTREGISTER_DEVICEMAP)) {
        piece->is_pinned = true;
        if (driver.cuMemHostGetDevicePointer_v2(&piece->on_device, piece->bytes, 0))
            piece->on_device = 0;
    }
    return piece->on_device;
}

static int queue_pieces(struct loading *loading, CUstream stream) {
    const struct workspace *workspace = loading->workspace;
    for (size_t i; (i = loading->next++) < loading->tier->count;) {
        struct tier_piece *piece = &loading->tier->pieces[i];
        struct floats_job *jobs = (struct floats_job *)workspace->staging + loading->starts[i];
        size_t count = loading->starts[i + 1] - loading->starts[i];
        TRY(progress_check(loading->progress));
        if (!count || !pin(piece))
            continue;
        for (size_t k = 0; k < count; k++)
            jobs[k].coded += piece->on_device;
        TRY(workspace_code(workspace, workspace->decode, jobs, count, stream));
        loading->progress->total_bytes += count * CHUNK_SIZE;
        loading->progress->done_bytes += count * CHUNK_SIZE;
    }
    return 0;
}

static int load_pieces(void *context, unsigned worker) {
    struct loading *loading = context;
    const struct workspace *workspace = loading->workspace;
    CLEANUP(node_leave) struct node_visit visit = node_enter(workspace->node);
    CUstream stream = worker % 2 ? workspace->side_stream : workspace->stream;
    TRY(DRIVER_CALL(cuCtxSetCurrent, workspace->context));
    int result = queue_pieces(loading, stream);
    CUresult status = driver.cuStreamSynchronize(stream);
    return result < 0 ? result : driver_check(status, "loading from the RAM tier");
}

static int load_some(struct loading *loading, const struct chunk_list *chunks,
                     struct chunk_list *rest) {
    const struct tier *tier = loading->tier;
    AUTO_FREE size_t *starts = loading->starts = calloc(tier->count + 1, sizeof *starts);
    AUTO_FREE const struct location **found = calloc(chunks->count, sizeof(struct location *));
    if (!starts || !found)
        return fail_memory();
    plan_jobs(loading, chunks, found);
    TRY(run_parallel((unsigned)MIN(tier->count, PINNERS), load_pieces, loading));

    for (size_t i = 0; i < chunks->count; i++)
        if (!found[i] || !tier->pieces[found[i]->pack].on_device)
            chunk_list_add(rest, chunks->addresses[i], chunks->hashes[i]);
    return 0;
}

int tier_load(struct tier *tier, struct workspace *workspace, const struct chunk_list *chunks,
              struct chunk_list *ret_rest, struct progress *progress) {
    TRY(chunk_list_reserve(ret_rest, chunks->count));
    for (size_t done = 0; done < chunks->count; done += JOBS_MAX) {
        struct chunk_list some = {chunks->addresses + done, chunks->hashes + done,
                                  MIN(JOBS_MAX, chunks->count - done)};
        TRY(load_some(&(struct loading){tier, workspace, .progress = progress}, &some, ret_rest));
    }
    return 0;
}
