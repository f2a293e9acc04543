#include "common/store/pack_refs.h"

#include <strings.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"

struct tally {
    struct pack_refs *pack_refs;
    const char *replaced;
    struct hash boot;
};

static struct hash key_of(uint64_t pack_id) {
    return hash_of(&pack_id, sizeof pack_id);
}

static struct pack_record *record_of(struct pack_refs *pack_refs, const struct pack_ref *ref) {
    struct location fresh = {.hash = key_of(ref->id), .pack = (uint32_t)pack_refs->count};
    uint32_t number = index_add(&pack_refs->by_id, &fresh)->pack;
    if (number == pack_refs->count)
        pack_refs->records[pack_refs->count++] = (struct pack_record){.ref = *ref};
    return &pack_refs->records[number];
}

static int count_snapshot(void *context, const char *id, int result,
                          const struct manifest *manifest) {
    const struct tally *tally = context;
    struct pack_refs *pack_refs = tally->pack_refs;
    if (result < 0) {
        pack_refs->incomplete = true;
        return 0;
    }
    pack_refs->snapshot_count++;
    pack_refs->newest_ns = MAX(pack_refs->newest_ns, manifest->info.created_ns);
    pack_refs->any_durable |= manifest->durable;

    TRY(index_reserve(&pack_refs->by_id, manifest->pack_count));
    TRY(array_reserve(&pack_refs->records, &pack_refs->capacity,
                      pack_refs->count + manifest->pack_count, sizeof *pack_refs->records));
    bool stays = !tally->replaced || strcasecmp(id, tally->replaced) != 0;
    bool vouches = manifest_vouches(manifest, tally->boot);
    uint64_t number = 0;
    (void)file_name_parse(id, "", &number);
    for (size_t i = 0; i < manifest->pack_count; i++) {
        struct pack_record *record = record_of(pack_refs, &manifest->packs[i]);
        if (vouches == record->trusted ? manifest->info.created_ns >= record->snapshot_ns
                                       : vouches) {
            record->snapshot_id = number;
            record->snapshot_ns = manifest->info.created_ns;
        }
        record->trusted |= vouches;
        record->shared |= stays;
    }
    return 0;
}

int pack_refs_read(struct pack_refs *pack_refs, const struct store *store, const char *replaced) {
    return manifest_each(store, count_snapshot,
                         &(struct tally){pack_refs, replaced, current_boot()});
}

const struct pack_record *pack_refs_find(const struct pack_refs *pack_refs, uint64_t pack_id) {
    const struct location *found = index_find(&pack_refs->by_id, key_of(pack_id));
    return found ? &pack_refs->records[found->pack] : NULL;
}

bool pack_refs_has(const struct pack_refs *pack_refs, uint64_t pack_id) {
    return pack_refs_find(pack_refs, pack_id) != NULL;
}

void pack_refs_free(struct pack_refs *pack_refs) {
    free(pack_refs->records);
    index_free(&pack_refs->by_id);
}
