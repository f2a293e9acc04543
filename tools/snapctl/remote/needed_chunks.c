#include "tools/snapctl/remote/needed_chunks.h"

#include "common/object_log/records.h"
#include "common/store/blob.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

static int add_level(struct snapshot *snapshot, const struct blob *level,
                     struct needed_chunks *needs) {
    size_t count = chunk_count(level->size);
    AUTO_FREE struct hash *hashes = allocate(count, sizeof *hashes);
    TRY(snapshot_hashes(snapshot, level, hashes));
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

static int add_blob(struct snapshot *snapshot, struct blob level, struct needed_chunks *needs) {
    for (; level.size > CHUNK_SIZE; level = blob_list(&level))
        TRY(add_level(snapshot, &level, needs));
    return level.size ? add_level(snapshot, &level, needs) : 0;
}

static int add_log(struct snapshot *snapshot, const struct blob *blob,
                   struct needed_chunks *needs) {
    CLEANUP(log_free) struct log log = {0};
    TRY(log_read_blob(snapshot, blob, &log));
    for (size_t i = 0; i < log.count; i++)
        TRY(add_blob(snapshot, log.records[i].content, needs));
    return add_blob(snapshot, *blob, needs);
}

struct search {
    struct snapshot *snapshot;
    struct needed_chunks *needs;
};

static int add_found(void *context, const struct blob *blob) {
    const struct search *search = context;
    return add_blob(search->snapshot, *blob, search->needs);
}

int needed_chunks_find(struct snapshot *snapshot, struct needed_chunks *needs) {
    const struct snapshot_info *info = snapshot_info(snapshot);
    TRY(add_log(snapshot, &info->log, needs));
    if (info->kind != SNAPSHOT_PROCESS)
        return 0;
    AUTO_JSON json_t *metadata = NULL;
    TRY(metadata_load(snapshot, &metadata));
    const json_t *members = json_object_get(metadata, "members");
    for (size_t i = 0; i < json_array_size(members); i++) {
        struct blob log;
        TRY(blob_from_json(json_object_get(json_array_get(members, i), "log"), &log));
        TRY(add_log(snapshot, &log, needs));
    }
    TRY(blobs_each(metadata, add_found, &(struct search){snapshot, needs}));
    return add_blob(snapshot, info->metadata, needs);
}

void needed_chunks_free(struct needed_chunks *needs) {
    index_free(&needs->index);
}
