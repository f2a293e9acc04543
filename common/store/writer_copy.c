/* Makes a snapshot's blobs part of one that is being written. */
#include "common/base/failure.h"
#include "common/store/blob.h"
#include "common/store/writer_internal.h"

struct copy {
    struct store_writer *writer;
    struct snapshot *from;
    struct hash *hashes; /* of the full-sized chunks; in the end, of those that are missing */
    size_t count, capacity;
};

static void copy_free(struct copy *copy) {
    free(copy->hashes);
}

static int copy_chunk(const struct copy *copy, struct pack_writer *packs, struct blob chunk) {
    AUTO_FREE void *bytes = malloc(chunk.size);
    struct packed packed = {.bytes = bytes};
    TRY(bytes ? snapshot_read_packed(copy->from, &chunk, &packed) : fail_memory());
    return pack_writer_put(packs, chunk.root, &packed);
}

static int copy_short_chunk(const struct copy *copy, struct blob chunk) {
    int had = dedup_claim(copy->writer->dedup, chunk.root, chunk.size);
    if (had)
        return MIN(had, 0);
    CLEANUP(pack_writer_release) struct pack_writer *packs = NULL;
    TRY(pack_writer_acquire(copy->writer, &packs));
    return copy_chunk(copy, packs, chunk);
}

/* Notes its full-sized chunks, and copies a shorter last one at once. */
static int take_level(struct copy *copy, const struct blob *level) {
    TRY(array_reserve(&copy->hashes, &copy->capacity, copy->count + chunk_count(level->size) + 1,
                      sizeof *copy->hashes));
    TRY(snapshot_hashes(copy->from, level, copy->hashes + copy->count));
    copy->count += level->size / CHUNK_SIZE;
    uint64_t rest = level->size % CHUNK_SIZE;
    return rest ? copy_short_chunk(copy, (struct blob){rest, copy->hashes[copy->count]}) : 0;
}

static int take_blob(struct copy *copy, struct blob level) {
    for (; level.size > CHUNK_SIZE; level = blob_list(&level))
        TRY(take_level(copy, &level));
    return take_level(copy, &level);
}

static int keep_missing(struct copy *copy) {
    AUTO_FREE bool *missing = calloc(copy->count + 1, sizeof *missing);
    if (!missing)
        return fail_memory();
    TRY(store_writer_need(copy->writer, copy->hashes, copy->count, missing));
    size_t kept = 0;
    for (size_t i = 0; i < copy->count; i++)
        if (missing[i])
            copy->hashes[kept++] = copy->hashes[i];
    copy->count = kept;
    return 0;
}

static int copy_missing(void *context, struct pack_writer *packs, size_t number) {
    const struct copy *copy = context;
    return copy_chunk(copy, packs, (struct blob){CHUNK_SIZE, copy->hashes[number]});
}

int store_writer_copy(struct store_writer *writer, struct snapshot *from, const struct blob *blobs,
                      size_t count) {
    CLEANUP(copy_free) struct copy copy = {.writer = writer, .from = from};
    for (size_t i = 0; i < count; i++)
        TRY(take_blob(&copy, blobs[i]));
    const struct manifest *source = snapshot_manifest(from);
    if (!lineage_is_known(&writer->lineage)) {
        writer->lineage = source->lineage;
        writer->transient = source->transient;
    }
    TRY(dedup_trust(writer->dedup, source, copy.hashes, copy.count));
    TRY(keep_missing(&copy));
    return pack_writer_spread(writer, copy.count, copy_missing, &copy);
}
