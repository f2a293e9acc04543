/* Packs arrive in a folder that outlasts a failure. As each does, the chunks that the store
 * lacks are rehashed and written as any writer's are, so the store's rules hold with no exception.
 */
#include "tools/snapctl/remote/pull.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/store/files.h"
#include "common/store/import.h"
#include "common/store/manifest.h"
#include "common/store/repair.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/remote/pack_check.h"
#include "tools/snapctl/snapshot/scrub.h"

#define SLACK_BYTES MIB /* for tables, and the snapshot's file */
#define POLL_NS (2 * NS_PER_MS)

struct pull {
    struct remote *remote;
    struct store *store;
    struct snapshot_info *info;
    struct phases *phases;
    bool replaces; /* the store has it, damaged */
    struct tmpdir arrivals;
    struct store_writer *writer;
    struct rows rows;
    struct index index; /* for pull_read(): a location's `pack` numbers the chunk's row */
    struct load *loads;
    size_t load_count;
    uint64_t missing_bytes;
    bool is_cramped;
    atomic_size_t next;

    struct remote_file *files; /* to fetch */
    size_t file_count;
    uint64_t fetched_bytes;
    atomic_bool has_fetched; /* and so the next two are set */
    int fetch_result;
    char fetch_text[FAILURE_TEXT_MAX];
};

void pull_free(struct pull *pull) {
    if (!pull)
        return;
    store_writer_free(pull->writer);
    rows_free(&pull->rows);
    index_free(&pull->index);
    free(pull->loads);
    free(pull->files);
    staging_close(&pull->arrivals);
    free(pull);
}

static void end_phase(const struct pull *pull, const char *name) {
    if (pull->phases)
        phases_end(pull->phases, name);
}

/* Trusts its packs as far as a writer would. */
static int check_local(struct store *store, const char *id, struct snapshot_info *ret_info) {
    AUTO_STORED struct stored stored = {0};
    CLEANUP(scrub_free) struct scrub scrub = {0};
    TRY(stored_open_id(store, id, &stored));
    if (snapshot_is_suspect(stored.snapshot))
        TRY(scrub_run(&stored, &scrub));
    if (scrub.count)
        return fail(OUTCOME_DAMAGED, "%s", scrub.damages[0].cause);
    *ret_info = *stored.info;
    return 0;
}

static int keep_missing(struct pull *pull) {
    struct rows *rows = &pull->rows;
    AUTO_FREE struct blob *chunks = allocate(rows->count, sizeof *chunks);
    AUTO_FREE bool *missing = allocate(rows->count, sizeof *missing);
    for (size_t i = 0; i < rows->count; i++)
        chunks[i] = (struct blob){rows->items[i].raw_size, rows->items[i].hash};
    TRY(store_writer_need_chunks(pull->writer, chunks, rows->count, missing));
    size_t kept = 0;
    for (size_t i = 0; i < rows->count; i++) {
        if (missing[i]) {
            pull->missing_bytes += row_stored_size(&rows->items[i]);
            rows->items[kept++] = rows->items[i];
        }
    }
    rows->count = kept;
    return 0;
}

static int plan_loads(struct pull *pull) {
    rows_sort(&pull->rows);
    for (const struct row *row = pull->rows.items; row < pull->rows.items + pull->rows.count; row++)
        if (!row_is_there(pull->remote, row))
            return fail(OUTCOME_DAMAGED,
                        "%s in %s is missing or cut short; push the snapshot again",
                        remote_name(REMOTE_PACK, row->pack).text, pull->remote->address.name);
    pull->loads = loads_of(pull->rows.items, pull->rows.count, &pull->load_count);
    return 0;
}

static void discard(const struct pull *pull, const struct load *load) {
    (void)unlinkat(pull->arrivals.fd, remote_name(REMOTE_PACK, load->rows->pack).text, 0);
}

/* A small job should not leave many small packs. */
static unsigned thread_count(const struct pull *pull) {
    return worker_count(howmany(pull->rows.count, REMOTE_PACK_CHUNKS));
}

/* What an earlier try left was never synced, and may be cut short. */
static int inspect_some(void *context, unsigned worker) {
    (void)worker;
    struct pull *pull = context;
    for (size_t i; (i = pull->next++) < pull->load_count;) {
        TRY(staging_check_interruption());
        pull->loads[i].has_arrived =
            load_read(pull->remote, pull->arrivals.fd, &pull->loads[i], NULL) == 0;
        if (!pull->loads[i].has_arrived)
            discard(pull, &pull->loads[i]);
    }
    return 0;
}

static int plan_fetch(struct pull *pull, const char *store_path) {
    TRY(run_parallel(thread_count(pull), inspect_some, pull));
    pull->files = allocate(pull->load_count, sizeof *pull->files);
    for (const struct load *load = pull->loads; load < pull->loads + pull->load_count; load++) {
        if (!load->has_arrived) {
            pull->files[pull->file_count++] =
                *remote_find(pull->remote, REMOTE_PACK, load->rows->pack);
            pull->fetched_bytes += load->rows->pack_size;
        }
    }
    uint64_t room = folder_space(pull->arrivals.fd);
    uint64_t in_hand = (uint64_t)thread_count(pull) * REMOTE_PACK_CHUNKS * CHUNK_SIZE;
    uint64_t needed = pull->fetched_bytes + MIN(pull->missing_bytes, in_hand) + SLACK_BYTES;
    if (needed > room)
        return fail(OUTCOME_RETRY,
                    "the pull needs %s in the store %s, whose disk has %s free" DISK_FULL_REMEDY,
                    size_text(needed).text, store_path, size_text(room).text);
    pull->is_cramped = pull->fetched_bytes + pull->missing_bytes > room / 2;
    return 0;
}

static int fetch(struct pull *pull) {
    pull->fetch_result =
        remote_fetch(pull->remote, &pull->arrivals, pull->files, pull->file_count,
                     (struct gauge){"Pulling", .total_bytes = pull->fetched_bytes});
    COPY_TEXT(pull->fetch_text, failure_text());
    end_phase(pull, "transfer");
    pull->has_fetched = true;
    return pull->fetch_result;
}

/* rclone writes a file from its start to its end. One that never came is for its reader to name. */
static int await_pack(const struct pull *pull, const struct row *row, void (*on_wait)(void)) {
    for (struct stat status;; sleep_ns(POLL_NS)) {
        bool has_fetched = pull->has_fetched;
        if ((has_fetched || !pull->is_cramped) &&
            fstatat(pull->arrivals.fd, remote_name(REMOTE_PACK, row->pack).text, &status, 0) == 0 &&
            status.st_size == row->pack_size)
            return 0;
        if (has_fetched)
            return pull->fetch_result < 0 ? fail(-pull->fetch_result, "%s", pull->fetch_text) : 0;
        if (on_wait)
            on_wait();
    }
}

static int store_loads(struct pull *pull, struct pack_writer *packs, bool shows_progress) {
    for (size_t i; (i = pull->next++) < pull->load_count;) {
        TRY(staging_check_interruption());
        TRY(await_pack(pull, pull->loads[i].rows, NULL));
        int result = load_read(pull->remote, pull->arrivals.fd, &pull->loads[i], packs);
        if (result == 0 && pull->is_cramped)
            discard(pull, &pull->loads[i]);
        TRY(result);
        if (shows_progress && pull->has_fetched)
            progress_show("Verifying", pull->missing_bytes * i / pull->load_count,
                          pull->missing_bytes);
    }
    return 0;
}

static int fetch_or_store(void *context, unsigned worker) {
    struct pull *pull = context;
    if (worker == 0)
        return fetch(pull);
    struct pack_writer *packs;
    TRY(pack_writer_new(pull->writer, &packs));
    int result = store_loads(pull, packs, worker == 1);
    if (result == 0)
        return pack_writer_finish(packs);
    pull->next = pull->load_count;
    KEEPING_FAILURE((void)pack_writer_finish(packs));
    return result;
}

static bool packs_are_there(const struct pull *pull) {
    for (size_t i = 0; i < pull->rows.count; i++)
        if (!row_is_there(pull->remote, &pull->rows.items[i]))
            return false;
    return true;
}

static int check_interruption(void *context, uint64_t bytes) {
    (void)context;
    (void)bytes;
    return staging_check_interruption();
}

static int start_writer(struct pull *pull, struct store *store, const char *id) {
    CLEANUP(snapshot_close_pointed) struct snapshot *listed = NULL;
    TRY(snapshot_open(pull->remote->listed, id, &listed));
    struct store_writer_options options = {
        .durable = true,
        .reread = true,
        .on_reread = check_interruption,
        .lineage = snapshot_manifest(listed)->lineage,
        .deadline_ns = monotonic_ns() + pull->remote->rclone.timeout_ms * NS_PER_MS};
    TRY(store_writer_new(store, &options, &pull->writer));
    store_writer_seal(pull->writer, snapshot_manifest(listed)->seal);
    return 0;
}

/* A listing takes time, and so may show a snapshot without what was pushed just before it. */
static int find_missing(struct pull *pull, struct store *store, const struct snapshot_info *info) {
    struct remote *remote = pull->remote;
    uint64_t id = remote_id_of(info);
    if (!remote_find(remote, REMOTE_MAP, id))
        TRY(remote_list(remote));
    const struct remote_file *map = remote_find(remote, REMOTE_MAP, id);
    TRY(remote_fetch(remote, &remote->staging, map, map != NULL,
                     (struct gauge){.label = "Listing"}));
    TRY(rows_load(remote, REMOTE_MAP, id, &pull->rows));
    TRY(start_writer(pull, store, info->id));
    TRY(keep_missing(pull));
    if (!packs_are_there(pull))
        TRY(remote_list(remote));
    return plan_loads(pull);
}

/* A process that is suspended in the damaged copy has its packs open, so those are what must be
 * repaired. Only packs that a snapshot names can give their chunks. */
static int repair_in_place(struct pull *pull, struct store *store, struct snapshot_info *info) {
    struct snapshot_info donor = *info;
    donor.for_dump = true; /* never listed, and swept up if we are killed */
    TRY(store_writer_publish(pull->writer, &donor));
    int result = store_repair(store, info->id);
    KEEPING_FAILURE((void)store_forget(store, donor.id));
    TRY(result);
    if (check_local(store, info->id, info) < 0)
        return fail(OUTCOME_REFUSED, "snapshot %s is pinned, and cannot be mended in place: %s",
                    info->id, failure_text());
    return 0;
}

static int replace_local(struct pull *pull, struct store *store, struct snapshot_info *info) {
    struct snapshot_info own;
    if (store_find(store, info->id, &own) == 0) { /* the remote's description is redacted */
        COPY_TEXT(info->command, own.command);
        COPY_TEXT(info->reasons, own.reasons);
    }
    int result = store_forget(store, info->id);
    if (result == -OUTCOME_REFUSED)
        return repair_in_place(pull, store, info);
    TRY(result);
    return store_writer_import(pull->writer, info);
}

int pull_begin(struct remote *remote, struct store *store, const char *store_path,
               struct phases *phases, struct snapshot_info *info, struct pull **ret_pull) {
    struct pull *pull = *ret_pull = allocate(1, sizeof *pull);
    *pull = (struct pull){remote, store, info, phases, .arrivals = TMPDIR_INIT};
    TRY(staging_open_for_pull(&pull->arrivals, store_path, info->id, remote->rclone.timeout_ms));
    int local = check_local(store, info->id, info);
    if (local != -OUTCOME_MISSING && local != -OUTCOME_DAMAGED)
        return local < 0 ? local : 1;
    pull->replaces = local == -OUTCOME_DAMAGED;
    if (pull->replaces)
        print_warning("the store's own copy of %s is to be replaced: %s", info->id, failure_text());
    pull->arrivals.lasts = faccessat(pull->arrivals.fd, "packs", F_OK, 0) == 0;

    TRY(find_missing(pull, store, info));
    end_phase(pull, "survey");
    return plan_fetch(pull, store_path);
}

int pull_run(struct pull *pull) {
    pull->arrivals.lasts = true;
    pull->next = 0;
    TRY(run_parallel(1 + thread_count(pull), fetch_or_store, pull));
    end_phase(pull, "verify");

    progress_show_wait("Syncing");
    TRY(pull->replaces ? replace_local(pull, pull->store, pull->info)
                       : store_writer_import(pull->writer, pull->info));
    pull->arrivals.lasts = false;
    end_phase(pull, "publish");
    return 0;
}

int pull_name(struct store *store, struct name name, const char *id) {
    return strcmp(name.id, id) == 0 ? name_set(store, &name) : 0;
}

bool pull_is_cramped(const struct pull *pull) {
    return pull->is_cramped;
}

int pull_preview(struct pull *pull, struct chunk_supplier supplier,
                 struct snapshot **ret_snapshot) {
    TRY(index_reserve(&pull->index, pull->rows.count));
    for (uint32_t i = 0; i < pull->rows.count; i++)
        index_add(&pull->index, &(struct location){pull->rows.items[i].hash, .pack = i});
    return store_writer_preview(pull->writer, pull->info, supplier, ret_snapshot);
}

int pull_read(struct pull *pull, struct hash hash, size_t size, struct packed *chunk,
              void (*on_wait)(void)) {
    const struct location *location = index_find(&pull->index, hash);
    const struct row *row = location ? &pull->rows.items[location->pack] : NULL;
    if (!row || row->raw_size != size || row_stored_size(row) > size)
        return fail(OUTCOME_DAMAGED, "the map of snapshot %s in %s lacks a chunk; push it again",
                    pull->info->id, pull->remote->address.name);
    TRY(await_pack(pull, row, on_wait));
    struct remote_name name = remote_name(REMOTE_PACK, row->pack);
    AUTO_CLOSE int fd = openat(pull->arrivals.fd, name.text, O_RDONLY | O_CLOEXEC);
    *chunk = (struct packed){chunk->bytes, row_stored_size(row), row->codec};
    return load_outcome(pull->remote, name,
                        fd < 0 ? errno : pread_all(fd, chunk->bytes, chunk->size, row->offset));
}
