#include "tools/snapctl/remote/referenced_chunks.h"

#include "common/object_log/records.h"
#include "common/store/blob.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

static int add_level(struct referenced_chunks *needs, const struct blob *level) {
    size_t count = chunk_count(level->size);
    AUTO_FREE struct hash *hashes = allocate(count, sizeof *hashes);
    TRY(snapshot_hashes(needs->snapshot, level, hashes));
    TRY(index_reserve(&needs->index, count));
    for (size_t i = 0; i < count; i++) {
        struct location chunk = {.hash = hashes[i],
                                 .pack = needs->blob_count,
                                 .size = (uint32_t)MIN(CHUNK_SIZE, level->size - i * CHUNK_SIZE)};
        if (!hash_is_of_zeros(chunk.hash))
            index_add(&needs->index, &chunk);
    }
    needs->blob_count++;
    return 0;
}

/* The lists of its chunks come first, as a reader needs them. */
static int add_blob(void *needs, const struct blob *blob) {
    if (blob->size > CHUNK_SIZE) {
        struct blob list = blob_list(blob);
        TRY(add_blob(needs, &list));
    }
    return blob->size ? add_level(needs, blob) : 0;
}

static int add_contents(struct referenced_chunks *needs, const struct blob *blob, bool of_regions) {
    CLEANUP(log_free) struct log log = {0};
    TRY(log_read_blob(needs->snapshot, blob, &log));
    for (const struct record *record = log.records; record < log.records + log.count; record++) {
        struct blob list = blob_list(&record->content);
        if (of_regions || record->type != RECORD_REGION)
            TRY(add_blob(needs, &record->content));
        else if (record->content.size > CHUNK_SIZE)
            TRY(add_blob(needs, &list));
    }
    return 0;
}

static int add_logs(struct referenced_chunks *needs, const json_t *members, bool of_regions) {
    TRY(add_contents(needs, &snapshot_info(needs->snapshot)->log, of_regions));
    for (size_t i = 0; i < json_array_size(members); i++) {
        struct blob log;
        TRY(blob_from_json(json_object_get(json_array_get(members, i), "log"), &log));
        TRY(add_contents(needs, &log, of_regions));
    }
    return 0;
}

int referenced_chunks_find(struct snapshot *snapshot, struct referenced_chunks *needs) {
    const struct snapshot_info *info = snapshot_info(snapshot);
    AUTO_JSON json_t *metadata = NULL;
    needs->snapshot = snapshot;
    if (info->kind == SNAPSHOT_PROCESS) {
        TRY(metadata_load(snapshot, &metadata));
        TRY(add_blob(needs, &info->metadata));
    }
    TRY(add_blob(needs, &info->log));
    TRY(add_logs(needs, json_object_get(metadata, "members"), false));
    TRY(blobs_each(metadata, add_blob, needs));
    return add_logs(needs, json_object_get(metadata, "members"), true);
}
