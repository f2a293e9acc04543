#include "common/store/pack_refs.h"

#include <strings.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"

struct tally {
    struct census *census;
    const char *replaced;
    struct hash boot;
};

static struct hash key_of(uint64_t pack_id) {
    return hash_of(&pack_id, sizeof pack_id);
}

static struct pack_record *record_of(struct census *census, const struct pack_ref *ref) {
    struct location fresh = {.hash = key_of(ref->id), .pack = (uint32_t)census->count};
    uint32_t number = index_add(&census->by_id, &fresh)->pack;
    if (number == census->count)
        census->records[census->count++] = (struct pack_record){.ref = *ref};
    return &census->records[number];
}

static int count_snapshot(void *context, const char *id, int result,
                          const struct manifest *manifest) {
    const struct tally *tally = context;
    struct census *census = tally->census;
    if (result < 0) {
        census->incomplete = true;
        return 0;
    }
    census->snapshot_count++;
    census->newest_ns = MAX(census->newest_ns, manifest->info.created_ns);
    census->any_durable |= manifest->durable;

    TRY(index_reserve(&census->by_id, manifest->pack_count));
    TRY(array_reserve(&census->records, &census->capacity, census->count + manifest->pack_count,
                      sizeof *census->records));
    bool stays = !tally->replaced || strcasecmp(id, tally->replaced) != 0;
    bool vouches = manifest_vouches(manifest, tally->boot);
    uint64_t number = 0;
    (void)file_name_parse(id, "", &number);
    for (size_t i = 0; i < manifest->pack_count; i++) {
        struct pack_record *record = record_of(census, &manifest->packs[i]);
        if (vouches == record->vouched ? manifest->info.created_ns >= record->snapshot_ns
                                       : vouches) {
            record->snapshot_id = number;
            record->snapshot_ns = manifest->info.created_ns;
        }
        record->vouched |= vouches;
        record->shared |= stays;
    }
    return 0;
}

int census_take(struct census *census, const struct store *store, const char *replaced) {
    return manifest_each(store, count_snapshot, &(struct tally){census, replaced, current_boot()});
}

const struct pack_record *census_find(const struct census *census, uint64_t pack_id) {
    const struct location *found = index_find(&census->by_id, key_of(pack_id));
    return found ? &census->records[found->pack] : NULL;
}

bool census_has(const struct census *census, uint64_t pack_id) {
    return census_find(census, pack_id) != NULL;
}

void census_free(struct census *census) {
    free(census->records);
    index_free(&census->by_id);
}
