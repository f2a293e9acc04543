/* Packs arrive in a folder that outlasts a failure. The chunks that the store lacks are then
 * rehashed and written as any writer's are, so the store's rules hold with no exception. */
#include "tools/snapctl/remote/pull.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

#include "common/store/files.h"
#include "common/store/import.h"
#include "common/store/manifest.h"
#include "common/store/repair.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/remote/pack_check.h"
#include "tools/snapctl/snapshot/scrub.h"

#define THREADS_MAX 16
#define SLACK_BYTES MIB /* for tables, and the snapshot's file */

struct pull {
    struct remote *remote;
    struct tmpdir arrivals;
    struct store_writer *writer;
    struct rows rows;
    struct load *loads;
    size_t load_count;
    uint64_t missing_bytes;
    bool is_cramped; /* the disk cannot hold all the packs beside what is made of them */
    atomic_size_t next;
};

static void pull_free(struct pull *pull) {
    store_writer_free(pull->writer);
    rows_free(&pull->rows);
    free(pull->loads);
    staging_close(&pull->arrivals);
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

static int run_on_loads(struct pull *pull, int (*work)(void *context, unsigned worker)) {
    size_t threads = MIN(cpu_count(), THREADS_MAX);
    pull->next = 0;
    /* A small job should not leave many small packs. */
    return run_parallel((unsigned)MIN(howmany(pull->rows.count, REMOTE_PACK_CHUNKS), threads), work,
                        pull);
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

static int fetch_loads(struct pull *pull, const char *store_path) {
    TRY(run_on_loads(pull, inspect_some));
    AUTO_FREE struct remote_file *files = allocate(pull->load_count, sizeof *files);
    size_t count = 0;
    uint64_t bytes = 0;
    for (const struct load *load = pull->loads; load < pull->loads + pull->load_count; load++) {
        if (!load->has_arrived) {
            files[count++] = *remote_find(pull->remote, REMOTE_PACK, load->rows->pack);
            bytes += load->rows->pack_size;
        }
    }
    uint64_t room = folder_space(pull->arrivals.fd);
    uint64_t in_hand = MIN(cpu_count(), THREADS_MAX) * REMOTE_PACK_CHUNKS * CHUNK_SIZE;
    uint64_t needed = bytes + MIN(pull->missing_bytes, in_hand) + SLACK_BYTES;
    if (needed > room)
        return fail(OUTCOME_RETRY, "the pull needs %s in the store %s, whose disk has %s free",
                    size_text(needed).text, store_path, size_text(room).text);
    pull->is_cramped = bytes + pull->missing_bytes > room / 2;
    pull->arrivals.lasts = true;
    return remote_fetch(pull->remote, &pull->arrivals, files, count,
                        (struct gauge){"Pulling", .total_bytes = bytes});
}

static int store_loads(struct pull *pull, struct pack_writer *packs, unsigned worker) {
    for (size_t i; (i = pull->next++) < pull->load_count;) {
        TRY(staging_check_interruption());
        int result = load_read(pull->remote, pull->arrivals.fd, &pull->loads[i], packs);
        if (result == -OUTCOME_DAMAGED || (result == 0 && pull->is_cramped))
            discard(pull, &pull->loads[i]);
        TRY(result);
        if (worker == 0)
            progress_show("Verifying", pull->missing_bytes * i / pull->load_count,
                          pull->missing_bytes);
    }
    return 0;
}

static int store_some(void *context, unsigned worker) {
    struct pull *pull = context;
    struct pack_writer *packs;
    TRY(pack_writer_new(pull->writer, &packs));
    int result = store_loads(pull, packs, worker);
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
    return store_writer_new(store, &options, &pull->writer);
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

int pull_snapshot(struct remote *remote, struct store *store, const char *store_path,
                  struct phases *phases, struct snapshot_info *info) {
    CLEANUP(pull_free) struct pull pull = {.remote = remote, .arrivals = TMPDIR_INIT};
    TRY(staging_open_for_pull(&pull.arrivals, store_path, info->id, remote->rclone.timeout_ms));
    int local = check_local(store, info->id, info);
    if (local != -OUTCOME_MISSING && local != -OUTCOME_DAMAGED)
        return local < 0 ? local : 1;
    if (local == -OUTCOME_DAMAGED)
        print_warning("the store's own copy of %s is to be replaced: %s", info->id, failure_text());
    pull.arrivals.lasts = faccessat(pull.arrivals.fd, "packs", F_OK, 0) == 0;

    TRY(find_missing(&pull, store, info));
    phases_end(phases, "survey");
    TRY(fetch_loads(&pull, store_path));
    phases_end(phases, "transfer");
    TRY(run_on_loads(&pull, store_some));
    phases_end(phases, "verify");

    progress_show_wait("Syncing");
    TRY(local == -OUTCOME_DAMAGED ? replace_local(&pull, store, info)
                                  : store_writer_import(pull.writer, info));
    pull.arrivals.lasts = false;
    phases_end(phases, "publish");
    return 0;
}
