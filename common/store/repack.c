#include "common/store/repack.h"

#include "common/base/failure.h"
#include "common/store/usage.h"
#include "common/store/writer_internal.h"

#define PACK_SIZE_MIN (256 * KIB) /* a smaller one is not worth opening its snapshots for */

struct survey {
    struct store *store;
    struct repack *repack;
    struct usage usage;
    uint64_t *live_bytes; /* for each of its packs */
    struct index counted; /* chunks, each with its pack */
    struct index leaving; /* packs */
    const char **movers;  /* the ids of the snapshots that have moved chunks so far */
    size_t mover_count;
};

static void survey_free(struct survey *survey) {
    usage_free(&survey->usage);
    free(survey->live_bytes);
    free(survey->movers);
    index_free(&survey->counted);
    index_free(&survey->leaving);
}

static bool may_leave(const struct survey *survey, size_t number) {
    const struct usage_pack *pack = &survey->usage.packs[number];
    return pack->bytes >= PACK_SIZE_MIN &&
           pack_is_mostly_dead(&pack->ref, survey->live_bytes[number]);
}

static bool names_one_to_leave(const struct survey *survey, const struct usage_entry *entry) {
    for (size_t i = 0; i < entry->use_count; i++)
        if (may_leave(survey, survey->usage.uses[entry->first_use + i]))
            return true;
    return false;
}

static void keep_packs(struct survey *survey, const struct usage_entry *entry) {
    for (size_t i = 0; i < entry->use_count; i++)
        survey->live_bytes[survey->usage.uses[entry->first_use + i]] = PACK_SIZE_MAX;
}

static int count_live(struct survey *survey, const struct usage_entry *entry) {
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    CLEANUP(index_free) struct index chunks = {0};
    TRY(snapshot_open(survey->store, entry->info.id, &snapshot));
    const struct manifest *manifest = snapshot_manifest(snapshot);
    if (manifest->has_unknown_fields)
        return fail(OUTCOME_REFUSED, "it may have blobs that only a newer gpusnap knows");
    TRY(survey->repack->list_chunks(snapshot, &chunks));
    for (size_t i = 0; i < chunks.count; i++) {
        const struct location *location = snapshot_locate(snapshot, chunks.locations[i].hash);
        struct hash key = pack_key(location ? manifest->packs[location->pack].id : 0);
        const struct location *pack = location ? index_find(&survey->usage.by_id, key) : NULL;
        if (!pack)
            return fail(OUTCOME_DAMAGED, "it is damaged, or has just been repacked");
        if (!may_leave(survey, pack->pack))
            continue;
        key.low ^= location->hash.low;
        key.high ^= location->hash.high;
        size_t before = survey->counted.count;
        TRY(index_reserve(&survey->counted, 1));
        index_add(&survey->counted, &(struct location){.hash = key});
        if (survey->counted.count > before)
            survey->live_bytes[pack->pack] += pack_bytes_of(location);
    }
    return 0;
}

/* Oldest first, so that a pack's own writer mostly settles it, and few snapshots are opened. */
static int find_mostly_dead(struct survey *survey) {
    const struct usage *usage = &survey->usage;
    const struct usage_entry *end = usage->entries + usage->count;
    survey->live_bytes = calloc(usage->pack_count + 1, sizeof *survey->live_bytes);
    survey->movers = calloc(usage->count + 1, sizeof *survey->movers);
    if (!survey->live_bytes || !survey->movers)
        return fail_memory();
    for (const struct usage_entry *entry = usage->entries; entry < end; entry++)
        if (!usage_is_listed(entry) || entry->is_pinned)
            keep_packs(survey, entry);
    for (const struct usage_entry *entry = usage->entries; entry < end; entry++)
        if (names_one_to_leave(survey, entry) && count_live(survey, entry) < 0)
            keep_packs(survey, entry);
    TRY(index_reserve(&survey->leaving, usage->pack_count));
    for (size_t i = 0; i < usage->pack_count; i++)
        if (may_leave(survey, i))
            index_add(&survey->leaving,
                      &(struct location){.hash = pack_key(usage->packs[i].ref.id)});
    return 0;
}

static int copy_chunks(const struct survey *survey, struct store_writer *writer, const char *id,
                       struct snapshot_info *ret_info) {
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    CLEANUP(index_free) struct index chunks = {0};
    TRY(snapshot_open(survey->store, id, &snapshot));
    TRY(survey->repack->list_chunks(snapshot, &chunks));
    AUTO_FREE struct blob *blobs = calloc(chunks.count + 1, sizeof *blobs);
    if (!blobs)
        return fail_memory();
    for (size_t i = 0; i < chunks.count; i++)
        blobs[i] = (struct blob){chunks.locations[i].size, chunks.locations[i].hash};
    for (size_t i = 0; i < survey->mover_count; i++) /* or each would move the same chunks again */
        TRY(dedup_follow(writer->dedup, survey->movers[i]));
    *ret_info = *snapshot_info(snapshot);
    store_writer_seal(writer, snapshot_manifest(snapshot)->seal);
    return store_writer_copy(writer, snapshot, blobs, chunks.count);
}

/* It rereads, as it may come to rely on another pack's copy of a chunk. */
static int rewrite(struct survey *survey, const char *id) {
    struct store_writer_options options = {.durable = true,
                                           .reread = true,
                                           .follows = id,
                                           .leaves = &survey->leaving,
                                           .deadline_ns = survey->repack->deadline_ns};
    struct store_writer *writer;
    struct snapshot_info info;
    TRY(store_writer_new(survey->store, &options, &writer));
    writer->imports = writer->rewrites = true;
    int result = copy_chunks(survey, writer, id, &info);
    if (result == 0)
        result = store_writer_publish(writer, &info);
    if (writer->listed && writer->pack_count)
        survey->movers[survey->mover_count++] = id;
    for (size_t i = 0; writer->listed && i < writer->pack_count; i++)
        survey->repack->written_bytes += writer->packs[i].size;
    if (result == 0 && writer->stays_sparse)
        result = fail(OUTCOME_RETRY, "the disk lacks the space to move all of its chunks");
    store_writer_free(writer);
    return result;
}

int store_repack(struct store *store, struct repack *repack) {
    CLEANUP(survey_free) struct survey survey = {store, .repack = repack};
    TRY(usage_read(&survey.usage, store));
    TRY(find_mostly_dead(&survey));
    for (size_t i = 0; i < survey.usage.count; i++) {
        const struct usage_entry *entry = &survey.usage.entries[i];
        if (names_one_to_leave(&survey, entry))
            repack->report(repack->context, entry->info.id, rewrite(&survey, entry->info.id));
    }
    return 0;
}
