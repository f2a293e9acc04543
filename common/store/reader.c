#include "common/store/reader.h"

#include <inttypes.h>
#include <string.h>
#include <sys/file.h>

#include "common/base/failure.h"
#include "common/store/blob.h"
#include "common/store/manifest.h"

/* Nothing in it but the packs' warmth changes once it is open, so readers take no lock. */
struct snapshot {
    int pin;
    char *store_path;
    struct manifest manifest;
    struct pack *packs;
    size_t pack_count;
    struct index index;
    struct chunk_source source;
    struct chunk_supplier supplier;
    enum reading reading;
};

static int locate(const struct snapshot *snapshot, struct hash hash, size_t size,
                  const struct location **ret_location) {
    const struct location *location = index_find(&snapshot->index, hash);
    if (!location || location->size != size)
        return fail(OUTCOME_DAMAGED,
                    "snapshot %s is damaged: none of its packs has chunk %016" PRIx64 "%016" PRIx64,
                    snapshot->manifest.info.id, hash.high, hash.low);
    *ret_location = location;
    return 0;
}

bool snapshot_is_supplied(const struct snapshot *snapshot, struct hash hash) {
    return snapshot->supplier.read && !index_find(&snapshot->index, hash);
}

static int fail_supplied(const struct snapshot *snapshot) {
    return fail(OUTCOME_DAMAGED, "a chunk of snapshot %s arrived damaged; push it again",
                snapshot->manifest.info.id);
}

int snapshot_read_supplied(const struct snapshot *snapshot, struct hash hash, size_t size,
                           bool leaves_floats, struct packed *chunk) {
    TRY(snapshot->supplier.read(snapshot->supplier.context, hash, size, chunk));
    if (chunk->codec && (size != CHUNK_SIZE || !chunk->size || chunk->size > CODED_SIZE_MAX))
        return fail_supplied(snapshot);
    if (!chunk->codec || (chunk->codec == CODEC_FLOATS && leaves_floats))
        return 0;
    AUTO_FREE void *copy = malloc(chunk->size);
    if (!copy)
        return fail_memory();
    struct packed coded = {memcpy(copy, chunk->bytes, chunk->size), chunk->size, chunk->codec};
    *chunk = (struct packed){chunk->bytes, CHUNK_SIZE, CODEC_NONE};
    return codec_decode(&coded, chunk->bytes);
}

static int read_chunk(void *context, struct hash hash, void *buffer, size_t size) {
    const struct snapshot *snapshot = context;
    if (snapshot_is_supplied(snapshot, hash)) {
        TRY(snapshot_read_supplied(snapshot, hash, size, false, &(struct packed){.bytes = buffer}));
        return hash_equal(hash_of(buffer, size), hash) ? 0 : fail_supplied(snapshot);
    }
    const struct location *location;
    TRY(locate(snapshot, hash, size, &location));
    return pack_read_chunk(&snapshot->packs[location->pack], location, buffer);
}

static int open_packs(struct snapshot *snapshot, const struct store *store) {
    const struct manifest *manifest = &snapshot->manifest;
    snapshot->store_path = strdup(store->path);
    snapshot->packs = calloc(manifest->pack_count + 1, sizeof *snapshot->packs);
    if (!snapshot->store_path || !snapshot->packs)
        return fail_memory();
    size_t chunks = 0;
    for (size_t i = 0; i < manifest->pack_count; i++)
        chunks += manifest->packs[i].chunk_count;
    TRY(index_reserve(&snapshot->index, chunks));

    for (uint32_t i = 0; i < manifest->pack_count; i++) {
        struct pack *pack = &snapshot->packs[snapshot->pack_count++];
        TRY(pack_load(pack, store, &manifest->packs[i]));
        TRY(pack_index(pack, i, &snapshot->index));
        free(TAKE(pack->entries));
        pack->store_path = snapshot->store_path;
    }
    return 0;
}

int snapshot_open(struct store *store, const char *id, struct snapshot **ret_snapshot) {
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = malloc(sizeof *snapshot);
    if (!snapshot)
        return fail_memory();
    *snapshot = (struct snapshot){.pin = -1, .source = {read_chunk, snapshot}};
    /* A file that is listed while pinned cannot be forgotten, so its packs cannot be deleted. */
    TRY(manifest_lock(store, id, LOCK_SH, &snapshot->pin));
    TRY(manifest_read(snapshot->pin, id, &snapshot->manifest));
    TRY(open_packs(snapshot, store));
    *ret_snapshot = TAKE(snapshot);
    return 0;
}

int snapshot_open_arriving(const struct store *store, struct manifest *manifest,
                           struct chunk_supplier supplier, struct snapshot **ret_snapshot) {
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = malloc(sizeof *snapshot);
    if (!snapshot)
        return fail_memory();
    *snapshot =
        (struct snapshot){.pin = -1, .manifest = *manifest, .source = {read_chunk, snapshot}};
    *manifest = (struct manifest){0};
    TRY(open_packs(snapshot, store));
    snapshot->supplier = supplier;
    *ret_snapshot = TAKE(snapshot);
    return 0;
}

const struct snapshot_info *snapshot_info(const struct snapshot *snapshot) {
    return &snapshot->manifest.info;
}

struct hash snapshot_boot(const struct snapshot *snapshot) {
    return snapshot->manifest.boot;
}

void snapshot_unpin(struct snapshot *snapshot) {
    file_close_locked(&snapshot->pin);
}

int *snapshot_pack_fd(struct snapshot *snapshot, size_t number) {
    return number < snapshot->pack_count ? &snapshot->packs[number].fd : NULL;
}

const struct manifest *snapshot_manifest(const struct snapshot *snapshot) {
    return &snapshot->manifest;
}

const struct location *snapshot_locate(const struct snapshot *snapshot, struct hash hash) {
    return index_find(&snapshot->index, hash);
}

bool snapshot_is_suspect(const struct snapshot *snapshot) {
    for (size_t i = 0; i < snapshot->pack_count; i++)
        if (snapshot->packs[i].touched)
            return true;
    return false;
}

int snapshot_read(struct snapshot *snapshot, const struct blob *blob, uint64_t offset, void *buffer,
                  size_t size) {
    if (offset > blob->size || size > blob->size - offset)
        return fail(OUTCOME_USAGE, "%zu bytes at offset %" PRIu64 " lie outside a blob of %" PRIu64,
                    size, offset, blob->size);
    return blob_read(&snapshot->source, blob, offset, buffer, size);
}

int snapshot_load(struct snapshot *snapshot, const struct blob *blob, void **ret_data) {
    AUTO_FREE char *data = blob->size < PTRDIFF_MAX ? malloc(blob->size + 1) : NULL;
    if (!data)
        return fail(OUTCOME_RETRY, "out of host memory: %s is needed", size_text(blob->size).text);
    TRY(snapshot_read(snapshot, blob, 0, data, blob->size));
    data[blob->size] = '\0';
    *ret_data = TAKE(data);
    return 0;
}

int snapshot_hashes(struct snapshot *snapshot, const struct blob *blob, struct hash *ret_hashes) {
    return blob_hashes(&snapshot->source, blob, 0, chunk_count(blob->size), ret_hashes);
}

int snapshot_read_packed(struct snapshot *snapshot, const struct blob *chunk,
                         struct packed *packed) {
    const struct location *location;
    TRY(locate(snapshot, chunk->root, chunk->size, &location));
    return pack_read_packed(&snapshot->packs[location->pack], location, packed);
}

void snapshot_set_reading(struct snapshot *snapshot, enum reading reading) {
    snapshot->reading = reading;
}

static bool is_cold(const struct snapshot *snapshot, size_t number) {
    if (snapshot->reading == READING_CACHED || snapshot->reading == READING_DIRECT)
        return snapshot->reading == READING_DIRECT;
    return pack_is_cold(&snapshot->packs[number], snapshot->manifest.packs[number].size);
}

bool snapshot_is_cold(struct snapshot *snapshot) {
    int64_t balance = 0;
    for (size_t i = 0; i < snapshot->pack_count; i++)
        balance += (is_cold(snapshot, i) ? 1 : -1) * (int64_t)snapshot->manifest.packs[i].size;
    return balance > 0;
}

static uint64_t end_of(const struct location *location) {
    return (uint64_t)location->offset + location_stored_size(location);
}

/* How many of the hashes follow one another in the pack, from `first` on. A pack's locations are
 * in the order of its bytes, so this needs no search. */
static size_t run_length(const struct index *index, const struct location *first,
                         const struct hash *hashes, size_t count) {
    size_t most = MIN(count, (size_t)(index->locations + index->count - first));
    size_t run = 1;
    while (run < most && hash_equal(first[run].hash, hashes[run]) &&
           first[run].pack == first->pack && first[run].size == CHUNK_SIZE &&
           first[run].codec == first->codec &&
           first[run].offset - end_of(&first[run - 1]) < PACK_LINE_SIZE)
        run++;
    return run;
}

int snapshot_find_run(struct snapshot *snapshot, const struct hash *hashes, size_t count,
                      struct chunk_run *ret_run) {
    const struct location *first;
    TRY(locate(snapshot, *hashes, CHUNK_SIZE, &first));
    size_t length = run_length(&snapshot->index, first, hashes, count);
    uint64_t start = first->offset - first->offset % PACK_ALIGNMENT;
    *ret_run = (struct chunk_run){
        .pack = &snapshot->packs[first->pack],
        .fd = snapshot->packs[first->pack].fd,
        .is_cold = is_cold(snapshot, first->pack),
        .offset = start,
        .size = round_up(end_of(&first[length - 1]), PACK_ALIGNMENT) - start,
        .codec = first->codec,
        .locations = first,
        .count = length,
    };
    return 0;
}

int snapshot_mark_corrupt(struct snapshot *snapshot, struct hash hash) {
    const struct location *location = index_find(&snapshot->index, hash);
    if (snapshot_is_supplied(snapshot, hash))
        return fail_supplied(snapshot);
    if (!location)
        return fail(OUTCOME_DAMAGED, "snapshot %s: a chunk that is in no pack came out wrong",
                    snapshot->manifest.info.id);
    return pack_mark_corrupt(&snapshot->packs[location->pack], location->offset);
}

void snapshot_close(struct snapshot *snapshot) {
    if (!snapshot)
        return;
    for (size_t i = 0; i < snapshot->pack_count; i++)
        pack_close(&snapshot->packs[i]);
    if (snapshot->supplier.close)
        snapshot->supplier.close(snapshot->supplier.context);
    file_close_locked(&snapshot->pin);
    index_free(&snapshot->index);
    manifest_free(&snapshot->manifest);
    free(snapshot->packs);
    free(snapshot->store_path);
    free(snapshot);
}
