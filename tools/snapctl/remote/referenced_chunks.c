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

static int add_blob(void *needs, const struct blob *blob) {
    struct blob level = *blob;
    for (; level.size > CHUNK_SIZE; level = blob_list(&level))
        TRY(add_level(needs, &level));
    return level.size ? add_level(needs, &level) : 0;
}

static int add_log(struct referenced_chunks *needs, const struct blob *blob) {
    CLEANUP(log_free) struct log log = {0};
    TRY(log_read_blob(needs->snapshot, blob, &log));
    for (size_t i = 0; i < log.count; i++)
        TRY(add_blob(needs, &log.records[i].content));
    return add_blob(needs, blob);
}

int referenced_chunks_find(struct snapshot *snapshot, struct referenced_chunks *needs) {
    const struct snapshot_info *info = snapshot_info(snapshot);
    needs->snapshot = snapshot;
    TRY(add_log(needs, &info->log));
    if (info->kind != SNAPSHOT_PROCESS)
        return 0;
    AUTO_JSON json_t *metadata = NULL;
    TRY(metadata_load(snapshot, &metadata));
    const json_t *members = json_object_get(metadata, "members");
    for (size_t i = 0; i < json_array_size(members); i++) {
        struct blob log;
        TRY(blob_from_json(json_object_get(json_array_get(members, i), "log"), &log));
        TRY(add_log(needs, &log));
    }
    TRY(blobs_each(metadata, add_blob, needs));
    return add_blob(needs, &info->metadata);
}
