#include "common/store/import.h"

#include "common/base/failure.h"
#include "common/store/manifest.h"
#include "common/store/writer_internal.h"

int snapshot_info_write(const struct snapshot_info *info, const struct manifest *source, int fd) {
    struct manifest manifest = {.info = *info, .lineage = source->lineage};
    COPY_TEXT(manifest.seal, source->seal);
    int error = manifest_write(&manifest, fd);
    return error ? fail_errno(-error, "cannot write the description of snapshot %s", info->id) : 0;
}

int store_writer_need_chunks(struct store_writer *writer, const struct blob *chunks, size_t count,
                             bool *ret_missing) {
    AUTO_FREE struct hash *hashes = calloc(count + 1, sizeof *hashes);
    AUTO_FREE bool *missing = calloc(count + 1, sizeof *missing);
    if (!hashes || !missing)
        return fail_memory();
    size_t full = 0;
    for (size_t i = 0; i < count; i++)
        if (chunks[i].size == CHUNK_SIZE)
            hashes[full++] = chunks[i].root;
    TRY(dedup_need(writer->dedup, hashes, full, store_space(writer->store), missing));

    full = 0;
    for (size_t i = 0; i < count; i++) {
        int had = chunks[i].size == CHUNK_SIZE
                      ? !missing[full++]
                      : dedup_claim(writer->dedup, chunks[i].root, chunks[i].size);
        TRY(had);
        ret_missing[i] = !had;
    }
    return 0;
}

int packed_is_chunk(const struct packed *packed, const struct blob *chunk) {
    if (packed->codec == CODEC_NONE)
        return packed->size == chunk->size &&
               hash_equal(hash_of(packed->bytes, packed->size), chunk->root);
    if (packed->codec >= CODEC_END || !packed->size || packed->size > CODED_SIZE_MAX ||
        chunk->size != CHUNK_SIZE)
        return 0;
    AUTO_FREE void *raw = calloc(1, CHUNK_SIZE);
    TRY(raw ? codec_decode(packed, raw) : fail_memory());
    return hash_equal(hash_of(raw, CHUNK_SIZE), chunk->root);
}

int store_writer_preview(const struct store_writer *writer, const struct snapshot_info *info,
                         struct chunk_supplier supplier, struct snapshot **ret_snapshot) {
    AUTO_MANIFEST struct manifest manifest = {.info = *info};
    COPY_TEXT(manifest.seal, writer->seal);
    TRY(dedup_list(writer->dedup, &manifest.packs, &manifest.pack_count, &(size_t){0}));
    return snapshot_open_arriving(writer->store, &manifest, supplier, ret_snapshot);
}

int store_writer_import(struct store_writer *writer, struct snapshot_info *info) {
    uint64_t number;
    if (!file_name_parse(info->id, "", &number))
        return fail(OUTCOME_USAGE, "'%s' is not a snapshot's id", info->id);
    if (manifest_is_listed(writer->store, info->id))
        return fail(OUTCOME_REFUSED, "snapshot %s is in %s already", info->id, writer->store->path);
    writer->imports = true;
    return store_writer_publish(writer, info);
}
