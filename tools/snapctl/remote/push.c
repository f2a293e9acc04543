/* Packs are cut the same way each time, and named by their contents. So an interrupted push finds
 * its own again, and hosts that push at once either write the same bytes or different files. */
#include "tools/snapctl/remote/push.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/store/files.h"
#include "common/store/import.h"
#include "common/store/manifest.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/remote/pack_check.h"
#include "tools/snapctl/remote/redact.h"
#include "tools/snapctl/remote/referenced_chunks.h"

/* A blob that adds this many chunks gets packs of its own, so that a host which has its neighbours,
 * such as a base model's weights, need not fetch them with it. */
#define OWN_PACK_CHUNKS 16

struct push {
    struct remote *remote;
    struct snapshot *snapshot;
    struct referenced_chunks needs;
    struct row *map;   /* for each need; with no size while the remote lacks it */
    struct row *added; /* what it lacks, pack by pack */
    size_t added_count;
    size_t *starts; /* of each new pack in that, and then the end */
    struct remote_file *packs;
    size_t pack_count;
    uint64_t total_bytes;
    _Atomic uint64_t packed_bytes; /* both before any codec */
    atomic_size_t next;
    size_t batch_end;
};

static void push_free(struct push *push) {
    index_free(&push->needs.index);
    free(push->map);
    free(push->added);
    free(push->starts);
    free(push->packs);
}

/* Its place in the map, or NULL if the snapshot has no need of that chunk. */
static struct row *place_of(const struct push *push, const struct row *row) {
    const struct location *need = index_find(&push->needs.index, row->hash);
    return need && row->raw_size == need->size ? &push->map[need - push->needs.index.locations]
                                               : NULL;
}

/* Adds nothing for a file that is not whole, which costs only bytes. */
static int read_existing(const struct push *push, const struct remote_file *file,
                         struct rows *rows) {
    int result = rows_load(push->remote, file->kind, file->id, rows);
    if (result == -OUTCOME_DAMAGED)
        print_warning("%s, so what it names may be sent again", failure_text());
    return result == -OUTCOME_DAMAGED || result == -OUTCOME_REFUSED ? 0 : result;
}

/* The rows, from all the tables, of the chunks that the snapshot needs. */
static int read_tables(const struct push *push, struct rows *rows) {
    const struct remote *remote = push->remote;
    for (const struct remote_file *file = remote->files; file < remote->files + remote->file_count;
         file++) {
        size_t kept = rows->count;
        if (file->kind == REMOTE_TABLE)
            TRY(read_existing(push, file, rows));
        for (size_t i = kept; i < rows->count; i++)
            if (place_of(push, &rows->items[i]))
                rows->items[kept++] = rows->items[i];
        rows->count = kept;
    }
    rows_sort(rows);
    return 0;
}

/* Fills in the map with the chunks that the remote has whole. */
static int find_existing(struct push *push) {
    AUTO_ROWS struct rows rows = {0};
    TRY(read_tables(push, &rows));
    TRY(packs_check(push->remote, rows.items, rows.count));
    for (size_t i = 0; i < rows.count; i++)
        if (row_is_there(push->remote, &rows.items[i]))
            *place_of(push, &rows.items[i]) = rows.items[i];
        else if (!place_of(push, &rows.items[i])->raw_size)
            place_of(push, &rows.items[i])->pack = rows.items[i].pack;

    const struct row *named = NULL;
    for (size_t i = 0; i < rows.count; i++) {
        if (place_of(push, &rows.items[i])->raw_size ||
            (named && named->pack == rows.items[i].pack))
            continue;
        named = &rows.items[i];
        print_warning("%s in %s is damaged or missing, so its chunks are sent again; other "
                      "snapshots that use it may need another push",
                      remote_name(REMOTE_PACK, named->pack).text, push->remote->address.name);
    }
    return 0;
}

static void plan_chunk(struct push *push, const struct location *need, bool starts_pack) {
    if (starts_pack || push->added_count - push->starts[push->pack_count - 1] == REMOTE_PACK_CHUNKS)
        push->starts[push->pack_count++] = push->added_count;
    push->added[push->added_count++] = (struct row){.hash = need->hash, .raw_size = need->size};
    push->starts[push->pack_count] = push->added_count;
    push->total_bytes += need->size;
}

static void plan_packs(struct push *push) {
    const struct location *needs = push->needs.index.locations;
    size_t count = push->needs.index.count;
    AUTO_FREE size_t *lacking = allocate(push->needs.blob_count, sizeof *lacking);
    for (size_t i = 0; i < count; i++)
        lacking[needs[i].pack] += !push->map[i].raw_size;
    push->added = allocate(count, sizeof *push->added);
    push->starts = allocate(count + 1, sizeof *push->starts);

    for (size_t i = 0; i < count; i++)
        if (!push->map[i].raw_size && lacking[needs[i].pack] < OWN_PACK_CHUNKS)
            plan_chunk(push, &needs[i], push->pack_count == 0);
    for (size_t i = 0, last_blob = SIZE_MAX; i < count; i++) {
        if (!push->map[i].raw_size && lacking[needs[i].pack] >= OWN_PACK_CHUNKS) {
            plan_chunk(push, &needs[i], needs[i].pack != last_blob);
            last_blob = needs[i].pack;
        }
    }
    push->packs = allocate(push->pack_count, sizeof *push->packs);
}

/* Each chunk is rehashed as it is read, so rot stays here. */
static int stage_pack(struct push *push, size_t number, char *bytes, void *chunk) {
    struct row *rows = push->added + push->starts[number];
    size_t count = push->starts[number + 1] - push->starts[number];
    uint32_t size = 0;
    for (struct row *row = rows; row < rows + count; row++) {
        struct packed packed = {.bytes = chunk};
        TRY(snapshot_read_packed(push->snapshot, &(struct blob){row->raw_size, row->hash},
                                 &packed));
        memcpy(bytes + size, chunk, packed.size);
        row->offset = size;
        row->codec = (uint16_t)packed.codec;
        row->coded_size = packed.codec ? (uint16_t)packed.size : 0;
        size += packed.size;
        push->packed_bytes += row->raw_size;
    }
    uint64_t id = pack_id_of(number, bytes, size), lost = place_of(push, rows)->pack;
    if (!((id ^ lost) << (64 - 4 * PACK_MD5_DIGITS))) /* which mends it for every snapshot */
        id = lost;
    for (struct row *row = rows; row < rows + count; row++) {
        row->pack = id;
        row->pack_size = size;
    }
    push->packs[number] = (struct remote_file){REMOTE_PACK, id, .size = size};
    return staging_write(&push->remote->staging, remote_name(REMOTE_PACK, id).text, bytes, size);
}

static int stage_some(void *context, unsigned worker) {
    struct push *push = context;
    AUTO_FREE char *bytes = allocate(REMOTE_PACK_CHUNKS, CHUNK_SIZE);
    AUTO_FREE void *chunk = allocate(1, CHUNK_SIZE); /* a codec wants it aligned */
    int result = 0;
    for (size_t i; result == 0 && (i = push->next++) < push->batch_end;) {
        result = staging_check_interruption();
        if (result == 0)
            result = stage_pack(push, i, bytes, chunk);
        if (worker == 0)
            progress_show("Packing", push->packed_bytes, push->total_bytes);
    }
    if (result < 0)
        push->next = push->batch_end;
    return result;
}

/* All the rest, unless that would take over half the room on a disk that a program may be using. */
static size_t end_of_batch(const struct push *push, size_t first) {
    uint64_t chunks = folder_space(push->remote->staging.fd) / 2 / CHUNK_SIZE;
    size_t end = first + 1;
    while (end < push->pack_count && push->starts[end + 1] - push->starts[first] <= chunks)
        end++;
    return end;
}

static int send_packs(struct push *push, uint64_t *ret_bytes) {
    *ret_bytes = 0;
    for (size_t first = 0; first < push->pack_count; first = push->batch_end) {
        push->next = first;
        push->batch_end = end_of_batch(push, first);
        TRY(run_parallel(worker_count(push->batch_end - first), stage_some, push));

        struct gauge gauge = {"Pushing", .start_bytes = *ret_bytes};
        for (size_t i = first; i < push->batch_end; i++)
            *ret_bytes += push->packs[i].size;
        gauge.total_bytes = *ret_bytes + push->total_bytes - push->packed_bytes;
        /* An interrupted push may have left some of them. */
        TRY(packs_check(push->remote, push->added + push->starts[first],
                        push->starts[push->batch_end] - push->starts[first]));
        TRY(remote_send(push->remote, push->packs + first, push->batch_end - first, gauge));
        for (size_t i = first; i < push->batch_end; i++)
            (void)unlinkat(push->remote->staging.fd,
                           remote_name(REMOTE_PACK, push->packs[i].id).text, 0);
    }
    return 0;
}

static int send_rows(struct push *push, uint64_t id, uint64_t *stored_bytes) {
    struct remote *remote = push->remote;
    for (size_t i = 0; i < push->added_count; i++)
        *place_of(push, &push->added[i]) = push->added[i];
    struct remote_file files[3] = {{.kind = REMOTE_MAP, .id = id}};
    size_t count = 0;
    TRY(rows_stage(remote, push->map, push->needs.index.count, &files[count++]));
    if (push->added_count) {
        files[count] = (struct remote_file){.kind = REMOTE_TABLE,
                                            .id = rows_id(push->added, push->added_count)};
        TRY(rows_stage(remote, push->added, push->added_count, &files[count++]));
    }
    if (!remote_find(remote, REMOTE_MARKER, 0))
        TRY(remote_stage_marker(remote, &files[count++]));
    for (size_t i = 0; i < count; i++)
        *stored_bytes += files[i].size;
    TRY(remote_send(remote, files, count, (struct gauge){.label = "Publishing"}));
    TRY(remote_commit(remote, push->packs, push->pack_count));
    return remote_commit(remote, files, count);
}

static int send_info(struct remote *remote, const struct snapshot_info *info,
                     const struct manifest *source) {
    struct remote_file file = {.kind = REMOTE_INFO, .id = remote_id_of(info)};
    AUTO_CLOSE int fd = -1;
    TRY(staging_create(&remote->staging, remote_name(file.kind, file.id).text, &fd));
    TRY(snapshot_info_write(info, source, fd));
    struct stat status;
    if (fstat(fd, &status) < 0)
        return fail_errno(errno, "cannot write to %s", remote->staging.path);
    file.size = (uint64_t)status.st_size;
    TRY(remote_send(remote, &file, 1, (struct gauge){.label = "Publishing"}));
    return remote_commit(remote, &file, 1);
}

int push_name(struct remote *remote, const struct name *name) {
    struct remote_file file = {.kind = REMOTE_NAME, .id = name->number};
    struct name_file bytes = name_encode(name);
    file.size = sizeof bytes;
    TRY(staging_write(&remote->staging, remote_name(file.kind, file.id).text, &bytes, file.size));
    TRY(remote_send(remote, &file, 1, (struct gauge){.label = "Publishing"}));
    return remote_commit(remote, &file, 1);
}

/* Returns 1 if the snapshot's own map is there, and is right. Only tables say what need not be
 * sent: a map may have arrived without its table, and later pushes read no other's map. */
static int find_missing(struct push *push, uint64_t id) {
    const struct remote *remote = push->remote;
    TRY(referenced_chunks_find(push->snapshot, &push->needs));
    push->map = allocate(push->needs.index.count, sizeof *push->map);
    TRY(find_existing(push));
    plan_packs(push);
    const struct remote_file *map = remote_find(remote, REMOTE_MAP, id);
    if (!map || push->added_count || !remote_find(remote, REMOTE_MARKER, 0))
        return 0;
    AUTO_ROWS struct rows rows = {0};
    TRY(read_existing(push, map, &rows));
    return rows.items && rows.count == push->needs.index.count &&
           memcmp(rows.items, push->map, rows.count * sizeof *rows.items) == 0;
}

int push_snapshot(struct remote *remote, struct snapshot *snapshot, struct phases *phases,
                  struct snapshot_info *ret_info) {
    CLEANUP(push_free) struct push push = {.remote = remote, .snapshot = snapshot};
    struct snapshot_info info = redact_description(snapshot);
    info.for_suspend = false; /* no process will replace it there */
    int is_mapped = find_missing(&push, remote_id_of(&info));
    TRY(is_mapped);
    phases_end(phases, "survey");
    TRY(send_packs(&push, &info.stored_bytes));
    phases_end(phases, "transfer");

    if (!is_mapped)
        TRY(send_rows(&push, remote_id_of(&info), &info.stored_bytes));
    if (store_find(remote->listed, info.id, ret_info) < 0 || !is_redacted(ret_info)) {
        TRY(send_info(remote, &info, snapshot_manifest(snapshot)));
        *ret_info = info;
    }
    phases_end(phases, "publish");
    return 0;
}
