#include "common/store/disk_index_lookup.h"

#include <fcntl.h>

#include "common/base/failure.h"

#define SMALL_PACK_ROWS 512 /* a larger one is all but sure to have a sampled hash */

void disk_index_lookup_free(struct disk_index_lookup *lookup) {
    index_free(&lookup->seen);
}

/* `pack` counts the look-ups that led to it in vain, and `used` says that it was reported. */
static int note(struct disk_index_lookup *lookup, uint64_t pack_id, struct location **ret_note) {
    TRY(index_reserve(&lookup->seen, 1));
    *ret_note = index_add(&lookup->seen, &(struct location){.hash = pack_key(pack_id)});
    return 0;
}

static int report(struct disk_index_lookup *lookup, const struct pack_ref *ref, bool trusted) {
    struct location *seen;
    TRY(note(lookup, ref->id, &seen));
    if (seen->used)
        return 0;
    seen->used = true;
    const struct pack_record *counted = pack_refs_find(lookup->pack_refs, ref->id);
    struct pack_record record = {*ref, .trusted = trusted, .shared = true};
    return lookup->take(lookup->context, counted ? counted : &record);
}

static int visit(struct disk_index_lookup *lookup, const char *id, uint64_t pack_id,
                 uint32_t rows_max) {
    AUTO_FILE int fd = -1;
    AUTO_MANIFEST struct manifest manifest = {0};
    int result = manifest_open(lookup->disk_index->store, id, O_RDONLY, &fd);
    if (result == 0)
        result = manifest_read(fd, id, &manifest);
    if (result < 0)
        return result == -OUTCOME_RETRY ? result : 0;
    bool trusted = manifest_is_trusted(&manifest, current_boot());
    for (size_t i = 0; i < manifest.pack_count; i++)
        if (manifest.packs[i].id == pack_id || manifest.packs[i].chunk_count <= rows_max)
            TRY(report(lookup, &manifest.packs[i], trusted));
    return 0;
}

int disk_index_lookup_snapshot(struct disk_index_lookup *lookup, const char *id) {
    LOCK_SCOPE(&lookup->lock);
    return id ? visit(lookup, id, 0, PACK_CHUNKS_MAX) : 0;
}

int disk_index_lookup_chunk(struct disk_index_lookup *lookup, struct hash hash) {
    uint64_t pack_id = disk_index_pack_of(lookup->disk_index, hash);
    if (!pack_id)
        return 0;
    LOCK_SCOPE(&lookup->lock);
    struct location *seen;
    TRY(note(lookup, pack_id, &seen));
    if (seen->used || seen->pack++)
        return 0;
    struct file_name id = file_name(disk_index_snapshot_of(lookup->disk_index, pack_id), "");
    return visit(lookup, id.text, pack_id, SMALL_PACK_ROWS);
}
