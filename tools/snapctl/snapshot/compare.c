#include "tools/snapctl/snapshot/compare.h"

#include "tools/snapctl/base/output.h"

/* One snapshot's blocks. Those that share a blob or a chunk come one after another, so keeping the
 * last of each means that none is read twice. */
struct side {
    struct snapshot *snapshot;
    struct block *blocks;
    size_t count, next;
    const struct blob *blob;
    struct hash *hashes; /* of `blob` */
    unsigned char *chunk;
    uint64_t chunk_start; /* where in `blob` that chunk is from; UINT64_MAX for nowhere */
};

static struct side side_new(const struct stored *stored, enum record_type type) {
    struct side side = {.snapshot = stored->snapshot, .chunk = allocate(CHUNK_SIZE, 1)};
    side.blocks = log_blocks(&stored->log, type, &side.count);
    return side;
}

static void side_free(struct side *side) {
    free(side->blocks);
    free(side->hashes);
    free(side->chunk);
}

static int load_hashes(struct side *side, const struct blob *blob) {
    if (side->blob == blob)
        return 0;
    free(side->hashes);
    side->hashes = allocate(chunk_count(blob->size), sizeof *side->hashes);
    side->blob = blob;
    side->chunk_start = UINT64_MAX;
    return snapshot_hashes(side->snapshot, blob, side->hashes);
}

/* The length of the chunk that `offset` lies in. */
static size_t chunk_length(const struct side *side, uint64_t offset) {
    return MIN(CHUNK_SIZE, side->blob->size - offset / CHUNK_SIZE * CHUNK_SIZE);
}

static int load_chunk(struct side *side, uint64_t offset) {
    uint64_t start = offset / CHUNK_SIZE * CHUNK_SIZE;
    if (side->chunk_start == start)
        return 0;
    side->chunk_start = start;
    return snapshot_read(side->snapshot, side->blob, start, side->chunk, chunk_length(side, start));
}

/* Returns 1 if the pieces differ, and 0 if not. Each lies within one chunk. */
static int pieces_differ(struct side *a, uint64_t at_a, struct side *b, uint64_t at_b,
                         size_t length) {
    if (at_a % CHUNK_SIZE == at_b % CHUNK_SIZE &&
        hash_equal(a->hashes[at_a / CHUNK_SIZE], b->hashes[at_b / CHUNK_SIZE]))
        return 0;
    if (length == chunk_length(a, at_a) && length == chunk_length(b, at_b))
        return 1;
    TRY(load_chunk(a, at_a));
    TRY(load_chunk(b, at_b));
    return memcmp(a->chunk + at_a % CHUNK_SIZE, b->chunk + at_b % CHUNK_SIZE, length) != 0;
}

static bool is_zero(const struct side *side, uint64_t offset) {
    return hash_is_of_zeros(side->hashes[offset / CHUNK_SIZE]);
}

/* Compares the next block of each side. */
static int measure(struct side *before, struct side *after, struct map *map,
                   struct change *ret_change) {
    const struct block *older = &before->blocks[before->next++],
                       *newer = &after->blocks[after->next++];
    uint64_t common = MIN(older->size, newer->size);
    *ret_change = (struct change){older->size == newer->size ? CHANGE_CHANGED : CHANGE_RESIZED,
                                  *newer, older->size, newer->size - common};
    TRY(load_hashes(before, older->blob));
    TRY(load_hashes(after, newer->blob));

    for (uint64_t done = 0, length; done < common; done += length) {
        uint64_t at_old = older->offset + done, at_new = newer->offset + done;
        length = MIN(common - done, CHUNK_SIZE - MAX(at_old % CHUNK_SIZE, at_new % CHUNK_SIZE));
        int differs = pieces_differ(before, at_old, after, at_new, length);
        TRY(differs);
        ret_change->changed_bytes += differs ? length : 0;
        enum shade if_same = is_zero(after, at_new) ? SHADE_ZERO : SHADE_UNCHANGED;
        memory_map_append(map, newer->address + done, length, differs ? SHADE_CHANGED : if_same);
    }
    memory_map_append(map, newer->address + common, newer->size - common, SHADE_CHANGED);
    return 0;
}

static int next_change(struct side *before, struct side *after, struct map *map,
                       struct change *ret_change) {
    int order = before->next == before->count ? 1 : -1;
    if (before->next < before->count && after->next < after->count)
        order = block_compare(&before->blocks[before->next], &after->blocks[after->next]);
    if (order == 0)
        return measure(before, after, map, ret_change);

    struct block block = order < 0 ? before->blocks[before->next++] : after->blocks[after->next++];
    *ret_change = order < 0 ? (struct change){CHANGE_REMOVED, block, block.size, 0}
                            : (struct change){CHANGE_ADDED, block, 0, block.size};
    memory_map_append(map, block.address, ret_change->changed_bytes, SHADE_CHANGED);
    return 0;
}

int compare_blocks(const struct stored *before, const struct stored *after, enum record_type type,
                   struct map *map, struct changes *changes) {
    CLEANUP(side_free) struct side older = side_new(before, type);
    CLEANUP(side_free) struct side newer = side_new(after, type);
    while (older.next < older.count || newer.next < newer.count) {
        struct change change;
        TRY(next_change(&older, &newer, map, &change));
        if (change.kind == CHANGE_CHANGED && !change.changed_bytes)
            continue;
        TRY(array_reserve(&changes->items, &changes->capacity, changes->count + 1, sizeof change));
        changes->items[changes->count++] = change;
        changes->changed_bytes += change.changed_bytes;
    }
    return 0;
}

int compare_with_nothing(const struct stored *stored, enum record_type type, struct map *map) {
    CLEANUP(side_free) struct side side = side_new(stored, type);
    for (const struct block *block = side.blocks; block < side.blocks + side.count; block++) {
        TRY(load_hashes(&side, block->blob));
        for (uint64_t done = 0, length; done < block->size; done += length) {
            uint64_t at = block->offset + done;
            length = MIN(block->size - done, CHUNK_SIZE - at % CHUNK_SIZE);
            memory_map_append(map, block->address + done, length,
                              is_zero(&side, at) ? SHADE_ZERO : SHADE_CHANGED);
        }
    }
    return 0;
}
