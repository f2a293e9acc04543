#include "tools/snapctl/snapshot/scrub.h"

#include <stdatomic.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/snapshot/metadata.h"

#define BATCH 64 /* neighbours go to one thread, which keeps reads from a disk in order */

/* One chunk of one record's content. */
struct piece {
    struct blob chunk;
    const struct record *record;
    uint64_t pid, offset;
    struct piece *original; /* the first piece with the same chunk: only that one is read */
    char *cause;            /* of the damage, if there is any */
};

struct pieces {
    struct snapshot *snapshot;
    const char *label;
    struct piece *items;
    size_t count, capacity;
    uint64_t total_bytes;
    _Atomic size_t next;
    _Atomic uint64_t done_bytes;
};

static void pieces_free(struct pieces *pieces) {
    for (size_t i = 0; i < pieces->count; i++)
        free(pieces->items[i].cause);
    free(pieces->items);
}

static int note_damage(struct scrub *scrub, const struct piece *piece, const char *cause) {
    uint64_t size = piece->chunk.size;
    struct damage *last = scrub->count ? &scrub->damages[scrub->count - 1] : NULL;
    if (last && last->record == piece->record && last->offset + last->size == piece->offset) {
        last->size += size;
        return 0;
    }
    TRY(array_reserve(&scrub->damages, &scrub->capacity, scrub->count + 1, sizeof *last));
    scrub->damages[scrub->count++] =
        (struct damage){piece->record, piece->pid, piece->offset, size, must(strdup(cause))};
    return 0;
}

static int add_pieces(struct pieces *pieces, const struct record *record, uint64_t pid,
                      struct scrub *scrub) {
    uint64_t size = record->content.size;
    size_t count = chunk_count(size);
    AUTO_FREE struct hash *hashes = allocate(count, sizeof *hashes);
    int result = snapshot_hashes(pieces->snapshot, &record->content, hashes);
    if (result == -OUTCOME_DAMAGED)
        return note_damage(scrub, &(struct piece){record->content, record, .pid = pid},
                           failure_text());
    TRY(result);

    TRY(array_reserve(&pieces->items, &pieces->capacity, pieces->count + count,
                      sizeof *pieces->items));
    for (size_t i = 0; i < count; i++)
        if (!hash_is_of_zeros(hashes[i]))
            pieces->items[pieces->count++] = (struct piece){
                .chunk = {MIN(CHUNK_SIZE, size - i * CHUNK_SIZE), hashes[i]},
                .record = record,
                .pid = pid,
                .offset = i * CHUNK_SIZE,
            };
    return 0;
}

static int find_originals(struct pieces *pieces) {
    CLEANUP(index_free) struct index seen = {0};
    TRY(index_reserve(&seen, pieces->count));
    for (size_t i = 0; i < pieces->count; i++) {
        struct piece *piece = &pieces->items[i];
        struct location here = {hash_of(&piece->chunk, sizeof piece->chunk), .offset = i};
        piece->original = &pieces->items[index_add(&seen, &here)->offset];
        pieces->total_bytes += piece->original == piece ? piece->chunk.size : 0;
    }
    return 0;
}

static int read_pieces(void *context, unsigned worker) {
    struct pieces *pieces = context;
    AUTO_FREE void *buffer = allocate(CHUNK_SIZE, 1);
    for (size_t start; (start = atomic_fetch_add(&pieces->next, BATCH)) < pieces->count;) {
        for (size_t i = start; i < MIN(start + BATCH, pieces->count); i++) {
            struct piece *piece = &pieces->items[i];
            if (piece->original != piece)
                continue;
            if (snapshot_read(pieces->snapshot, &piece->chunk, 0, buffer, piece->chunk.size) < 0)
                piece->cause = must(strdup(failure_text()));
            pieces->done_bytes += piece->chunk.size;
        }
        if (worker == 0)
            progress_show(pieces->label, pieces->done_bytes, pieces->total_bytes);
    }
    return 0;
}

static int add_other(struct scrub *scrub, struct other other) {
    TRY(array_reserve(&scrub->others, &scrub->other_capacity, scrub->other_count + 1,
                      sizeof *scrub->others));
    scrub->others[scrub->other_count++] = other;
    return 0;
}

struct section {
    struct scrub *scrub;
    const char *name;
};

static const char *name_of_section(const char *key) {
    static const char *const names[][2] = {{"image", "CRIU's image"},
                                           {"files", "a travelling file"},
                                           {"streams", "a connection's unread bytes"}};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(key, names[i][0]) == 0)
            return names[i][1];
    return "the dump's description";
}

static int add_found(void *context, const struct blob *blob) {
    const struct section *section = context;
    return add_other(section->scrub,
                     (struct other){.record = {.name = (char *)section->name, .content = *blob}});
}

static int list_others(struct snapshot *snapshot, struct scrub *scrub) {
    AUTO_JSON json_t *metadata = NULL;
    TRY(metadata_load(snapshot, &metadata));
    for (void *at = json_object_iter(metadata); at; at = json_object_iter_next(metadata, at))
        TRY(blobs_each(json_object_iter_value(at), add_found,
                       &(struct section){scrub, name_of_section(json_object_iter_key(at))}));
    const json_t *members = json_object_get(metadata, "members");
    for (size_t i = 1; i < json_array_size(members); i++) {
        struct blob blob;
        CLEANUP(log_free) struct log log = {0};
        TRY(blob_from_json(json_object_get(json_array_get(members, i), "log"), &blob));
        TRY(log_read_blob(snapshot, &blob, &log));
        for (const struct record *from = log.records; from < log.records + log.count; from++) {
            struct record record = {
                .type = from->type, .handle = from->handle, .content = from->content};
            TRY(add_other(scrub,
                          (struct other){record, json_number(json_array_get(members, i), "pid")}));
        }
    }
    return 0;
}

int scrub_run(const struct stored *stored, struct scrub *scrub) {
    CLEANUP(pieces_free)
    struct pieces pieces = {.snapshot = stored->snapshot, .label = stored->info->id};
    for (size_t i = 0; i < stored->log.count; i++)
        if (stored->log.records[i].content.size)
            TRY(add_pieces(&pieces, &stored->log.records[i], 0, scrub));
    if (stored->info->kind == SNAPSHOT_PROCESS)
        TRY(list_others(stored->snapshot, scrub));
    for (size_t i = 0; i < scrub->other_count; i++)
        if (scrub->others[i].record.content.size)
            TRY(add_pieces(&pieces, &scrub->others[i].record, scrub->others[i].pid, scrub));
    TRY(find_originals(&pieces));

    TRY(run_parallel(worker_count(pieces.count / BATCH + 1), read_pieces, &pieces));
    progress_clear();
    scrub->read_bytes = pieces.total_bytes;

    for (size_t i = 0; i < pieces.count; i++) {
        const struct piece *piece = &pieces.items[i];
        if (piece->original->cause)
            TRY(note_damage(scrub, piece, piece->original->cause));
    }
    return 0;
}

void scrub_free(struct scrub *scrub) {
    for (size_t i = 0; i < scrub->count; i++)
        free(scrub->damages[i].cause);
    free(scrub->damages);
    free(scrub->others);
}
