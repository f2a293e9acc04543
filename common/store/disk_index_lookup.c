#include "common/store/disk_index_lookup.h"

#include <fcntl.h>

#include "common/base/failure.h"

#define SMALL_PACK_ROWS 512 /* a larger one is all but sure to have a landmark */

void scout_free(struct scout *scout) {
    index_free(&scout->seen);
}

/* `pack` counts the look-ups that led to it in vain, and `used` says that it was reported. */
static int note(struct scout *scout, uint64_t pack_id, struct location **ret_note) {
    TRY(index_reserve(&scout->seen, 1));
    *ret_note =
        index_add(&scout->seen, &(struct location){.hash = hash_of(&pack_id, sizeof pack_id)});
    return 0;
}

static int report(struct scout *scout, const struct pack_ref *ref, bool vouched) {
    struct location *seen;
    TRY(note(scout, ref->id, &seen));
    if (seen->used)
        return 0;
    seen->used = true;
    const struct pack_record *counted = census_find(scout->census, ref->id);
    struct pack_record record = {*ref, .vouched = vouched, .shared = true};
    return scout->take(scout->context, counted ? counted : &record);
}

static int visit(struct scout *scout, const char *id, uint64_t pack_id, uint32_t rows_max) {
    AUTO_FILE int fd = -1;
    AUTO_MANIFEST struct manifest manifest = {0};
    int result = manifest_open(scout->hints->store, id, O_RDONLY, &fd);
    if (result == 0)
        result = manifest_read(fd, id, &manifest);
    if (result < 0)
        return result == -OUTCOME_RETRY ? result : 0;
    bool vouched = manifest_vouches(&manifest, current_boot());
    for (size_t i = 0; i < manifest.pack_count; i++)
        if (manifest.packs[i].id == pack_id || manifest.packs[i].chunk_count <= rows_max)
            TRY(report(scout, &manifest.packs[i], vouched));
    return 0;
}

int scout_snapshot(struct scout *scout, const char *id) {
    LOCK_SCOPE(&scout->lock);
    return id ? visit(scout, id, 0, PACK_CHUNKS_MAX) : 0;
}

int scout_chunk(struct scout *scout, struct hash hash) {
    uint64_t pack_id = hints_pack_of(scout->hints, hash);
    if (!pack_id)
        return 0;
    LOCK_SCOPE(&scout->lock);
    struct location *seen;
    TRY(note(scout, pack_id, &seen));
    if (seen->used || seen->pack++)
        return 0;
    struct file_name id = file_name(hints_snapshot_of(scout->hints, pack_id), "");
    return visit(scout, id.text, pack_id, SMALL_PACK_ROWS);
}
