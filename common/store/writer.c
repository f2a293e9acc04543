/* A writer's life, and the blobs that it adds. */
#include "common/store/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/blob.h"
#include "common/store/writer_internal.h"

int store_writer_fail(struct store_writer *writer, int error) {
    const char *path = writer->store->path;
    if (error == -ENOENT)
        return fail(OUTCOME_FAILED, "the store %s, or a part of it, has been deleted", path);
    if (error != -ENOSPC && error != -EDQUOT && error != -EFBIG)
        return fail_errno(-error, "cannot write to the store %s", path);
    uint64_t promised = writer->dedup ? dedup_promised_bytes(writer->dedup) : 0;
    return fail(OUTCOME_RETRY, "the snapshot needs about %s in the store %s: %s" DISK_FULL_REMEDY,
                size_text(MAX(promised, 4 * KIB)).text, path, strerror(-error));
}

static int start(struct store_writer *writer, const struct store_writer_options *options) {
    const struct store *store = writer->store;
    if (store->access != STORE_WRITE)
        return fail(OUTCOME_FAILED, "the store %s is open only for reading", store->path);
    writer->store_lock = file_open(store->root, MARKER_NAME, O_RDONLY);
    int error = writer->store_lock < 0
                    ? writer->store_lock
                    : file_lock(writer->store_lock, LOCK_SH, options->deadline_ns);
    if (error == -EWOULDBLOCK)
        return fail(OUTCOME_RETRY,
                    "timed out waiting for the store %s, in which space is being freed",
                    store->path);
    if (error)
        return store_writer_fail(writer, error);

    TRY(dedup_new(store, options, &writer->dedup));
    writer->path_is_synced = dedup_pack_refs(writer->dedup)->any_durable;
    writer->newest_ns = dedup_pack_refs(writer->dedup)->newest_ns;
    return 0;
}

void store_writer_seal(struct store_writer *writer, const char *seal) {
    COPY_TEXT(writer->seal, seal);
}

int store_writer_new(struct store *store, const struct store_writer_options *options,
                     struct store_writer **ret_writer) {
    struct store_writer *writer = malloc(sizeof *writer);
    if (!writer)
        return fail_memory();
    *writer = (struct store_writer){.store = store,
                                    .store_lock = -1,
                                    .durable = options->durable,
                                    .lineage = options->lineage,
                                    .transient = options->transient,
                                    .keep = options->keep,
                                    .policy = {store, options->compress,
                                               options->durable || options->precedes_durable,
                                               .lock = PTHREAD_MUTEX_INITIALIZER},
                                    .lock = PTHREAD_MUTEX_INITIALIZER};
    int result = start(writer, options);
    if (result < 0)
        store_writer_free(writer);
    else
        *ret_writer = writer;
    return result;
}

void store_writer_free(struct store_writer *writer) {
    if (!writer)
        return;
    pack_writer_discard_idle(writer);
    for (size_t i = 0; i < writer->pack_count && !writer->listed; i++)
        (void)unlinkat(writer->store->packs, file_name(writer->packs[i].id, PACK_SUFFIX).text, 0);
    file_close_locked(&writer->store_lock);
    dedup_free(writer->dedup);
    free(writer->packs);
    free(writer);
}

int store_writer_need(struct store_writer *writer, const struct hash *hashes, size_t count,
                      bool *ret_missing) {
    uint64_t space = store_space(writer->store);
    TRY(dedup_need(writer->dedup, hashes, count, space, ret_missing));
    uint64_t needed = 0;
    for (size_t i = 0; i < count; i++)
        needed += ret_missing[i] ? CHUNK_SIZE + sizeof(struct pack_entry) : 0;
    /* Floats shrink to half at best. For a codec that was asked for by name, only trying tells. */
    enum codec requested = writer->policy.requested;
    bool is_unbounded = requested == CODEC_LZ4 || requested == CODEC_ZSTD;
    if (!is_unbounded && (requested == CODEC_NONE ? needed : needed / 2) > space)
        return fail(
            OUTCOME_RETRY,
            "the snapshot needs %s in the store %s, whose disk has %s free" DISK_FULL_REMEDY,
            size_text(needed).text, writer->store->path, size_text(space).text);
    if (needed > space)
        writer->headroom_bytes = MAX(space / 16, 1);
    return 0;
}

void store_writer_lacks(struct store_writer *writer, const struct hash *hashes, size_t count,
                        bool *ret_lacking) {
    dedup_lacks(writer->dedup, hashes, count, ret_lacking);
}

void store_writer_holds(struct store_writer *writer, const struct hash *hashes, size_t count,
                        bool *ret_held) {
    dedup_holds(writer->dedup, hashes, count, ret_held);
}

uint64_t store_writer_space(const struct store_writer *writer) {
    return store_space(writer->store);
}

enum codec store_writer_codec(const struct store_writer *writer) {
    return writer->policy.requested;
}

bool store_writer_compresses(const struct store_writer *writer) {
    return compress_is_possible(&writer->policy);
}

/* Where a blob's bytes come from: memory, or else a file. */
struct origin {
    const char *data;
    int fd;
    uint64_t offset;
};

static int read_origin(const struct origin *origin, uint64_t offset, void *buffer, size_t size) {
    if (origin->data) {
        memcpy(buffer, origin->data + offset, size);
        return 0;
    }
    int error = pread_all(origin->fd, buffer, size, origin->offset + offset);
    if (error == ENODATA)
        return fail(OUTCOME_FAILED, "a file that was being stored ends early");
    return error ? fail_errno(error, "cannot read a file that was being stored") : 0;
}

static int keep_if_new(struct store_writer *writer, struct pack_writer *packs, const void *staged,
                       size_t size, struct hash *ret_hash) {
    *ret_hash = hash_of(staged, size);
    int had = dedup_claim(writer->dedup, *ret_hash, size);
    if (!had)
        pack_writer_keep(packs, *ret_hash, size);
    return MIN(had, 0);
}

static int add_chunks(struct store_writer *writer, const struct origin *origin, uint64_t size,
                      struct hash *ret_hashes) {
    CLEANUP(pack_writer_release) struct pack_writer *packs = NULL;
    TRY(pack_writer_acquire(writer, &packs));
    for (size_t i = 0; i < chunk_count(size); i++) {
        size_t part = MIN(CHUNK_SIZE, size - i * CHUNK_SIZE);
        void *copy;
        TRY(pack_writer_stage(packs, part, &copy));
        TRY(read_origin(origin, i * CHUNK_SIZE, copy, part));
        TRY(keep_if_new(writer, packs, copy, part, &ret_hashes[i]));
    }
    return 0;
}

struct fetching {
    struct store_writer *writer;
    chunk_fetcher *fetch;
    void *context;
    struct hash *hashes;
};

static int add_fetched(void *context, struct pack_writer *packs, size_t number) {
    const struct fetching *job = context;
    void *copy;
    TRY(pack_writer_stage(packs, CHUNK_SIZE, &copy));
    TRY(job->fetch(job->context, number, copy));
    return keep_if_new(job->writer, packs, copy, CHUNK_SIZE, &job->hashes[number]);
}

int store_writer_add_chunks(struct store_writer *writer, chunk_fetcher *fetch, void *context,
                            size_t count, struct hash *ret_hashes) {
    return pack_writer_spread(writer, count, add_fetched,
                              &(struct fetching){writer, fetch, context, ret_hashes});
}

static int add_blob(struct store_writer *writer, struct origin origin, uint64_t size,
                    struct blob *ret_blob) {
    AUTO_FREE struct hash *hashes = calloc(chunk_count(size) + 1, sizeof *hashes);
    if (!hashes)
        return fail_memory();
    /* Each level's names replace the list that they name, which is read well ahead of them. */
    for (uint64_t level = size;; level = chunk_count(level) * sizeof *hashes) {
        TRY(add_chunks(writer, &origin, level, hashes));
        if (level <= CHUNK_SIZE)
            break;
        origin = (struct origin){.data = (const char *)hashes};
    }
    *ret_blob = (struct blob){size, hashes[0]};
    return 0;
}

int store_writer_add_bytes(struct store_writer *writer, const void *data, uint64_t size,
                           struct blob *ret_blob) {
    return add_blob(writer, (struct origin){.data = data, .fd = -1}, size, ret_blob);
}

int store_writer_add_file(struct store_writer *writer, int fd, uint64_t offset, uint64_t size,
                          struct blob *ret_blob) {
    return add_blob(writer, (struct origin){.fd = fd, .offset = offset}, size, ret_blob);
}

int store_writer_add_hashes(struct store_writer *writer, const struct hash *hashes, size_t count,
                            struct blob *ret_blob) {
    if (!dedup_covers(writer->dedup, hashes, count))
        return fail(OUTCOME_FAILED, "a blob names a chunk that was not declared to the store");
    struct blob list = {0};
    if (count == 1)
        list.root = hashes[0];
    else
        TRY(store_writer_add_bytes(writer, hashes, count * sizeof *hashes, &list));
    *ret_blob = (struct blob){count * CHUNK_SIZE, list.root};
    return 0;
}

static int reuse_level(struct store_writer *writer, const struct blob *level) {
    size_t count = chunk_count(level->size);
    AUTO_FREE struct hash *hashes = calloc(count + 1, sizeof *hashes);
    if (!hashes)
        return fail_memory();
    struct chunk_source source = {dedup_read, writer->dedup};
    int result = blob_hashes(&source, level, 0, count, hashes);
    if (result < 0)
        return result == -OUTCOME_RETRY ? result : 0;
    result = 1;
    for (size_t i = 0; i < count && result == 1; i++)
        result = dedup_claim(writer->dedup, hashes[i], 0);
    return result;
}

int store_writer_reuse(struct store_writer *writer, const struct blob *blob) {
    for (struct blob level = *blob;; level = blob_list(&level)) {
        int result = reuse_level(writer, &level);
        if (result != 1 || level.size <= CHUNK_SIZE)
            return result;
    }
}
