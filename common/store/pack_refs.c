#include "common/store/pack_refs.h"

#include <strings.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"

struct scan {
    const struct store *store;
    struct pack_refs *refs;
    const char *replaced;
    struct hash boot;
};

static struct pack_record *record_of(struct pack_refs *refs, const struct pack_ref *ref) {
    struct location fresh = {.hash = pack_key(ref->id), .pack = (uint32_t)refs->count};
    uint32_t number = index_add(&refs->by_id, &fresh)->pack;
    if (number == refs->count)
        refs->records[refs->count++] = (struct pack_record){.ref = *ref};
    return &refs->records[number];
}

static int count_snapshot(void *context, const char *id, int result,
                          const struct manifest *manifest) {
    const struct scan *scan = context;
    struct pack_refs *refs = scan->refs;
    if (result < 0) {
        uint64_t written_ns = manifest_written_ns(scan->store, id);
        refs->unreadable_ns = MAX(refs->unreadable_ns, written_ns);
        return 0;
    }
    refs->snapshot_count++;
    refs->newest_ns = MAX(refs->newest_ns, manifest->info.created_ns);
    refs->any_durable |= manifest->durable;

    TRY(index_reserve(&refs->by_id, manifest->pack_count));
    TRY(array_reserve(&refs->records, &refs->capacity, refs->count + manifest->pack_count,
                      sizeof *refs->records));
    bool stays = !scan->replaced || strcasecmp(id, scan->replaced) != 0;
    bool is_trusted = manifest_is_trusted(manifest, scan->boot);
    uint64_t number = 0;
    (void)file_name_parse(id, "", &number);
    for (size_t i = 0; i < manifest->pack_count; i++) {
        struct pack_record *record = record_of(refs, &manifest->packs[i]);
        if (is_trusted == record->trusted ? manifest->info.created_ns >= record->snapshot_ns
                                          : is_trusted) {
            record->snapshot_id = number;
            record->snapshot_ns = manifest->info.created_ns;
        }
        record->trusted |= is_trusted;
        record->shared |= stays;
    }
    return 0;
}

int pack_refs_read(struct pack_refs *refs, const struct store *store, const char *replaced) {
    return manifest_each(store, count_snapshot,
                         &(struct scan){store, refs, replaced, current_boot()});
}

const struct pack_record *pack_refs_find(const struct pack_refs *refs, uint64_t pack_id) {
    const struct location *found = index_find(&refs->by_id, pack_key(pack_id));
    return found ? &refs->records[found->pack] : NULL;
}

void pack_refs_free(struct pack_refs *refs) {
    free(refs->records);
    index_free(&refs->by_id);
}
