/* `snapctl prune`: frees the space that no snapshot needs. */
#include <unistd.h>

#include "common/store/repack.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/base/tmpdir.h"
#include "tools/snapctl/commands/prune_selection.h"
#include "tools/snapctl/remote/referenced_chunks.h"
#include "tools/snapctl/remote/staging.h"
#include "tools/snapctl/snapshot/name_report.h"
#include "tools/snapctl/snapshot/retention.h"

struct pruning {
    struct prune prune;
    uint64_t timeout_ms;
    uint64_t freed_bytes, written_bytes;
    json_t *repacked; /* ids */
};

static void pruning_free(struct pruning *pruning) {
    prune_free(&pruning->prune);
    json_decref(pruning->repacked);
}

/* Garbage collection locks that file, and opening a store for writing makes it. */
static int make_marker(const char *path) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    return store_open(path, STORE_WRITE, &store);
}

/* That version may have rules of its own for the store. */
static int check_none_is_newer(const struct usage *usage) {
    for (size_t i = 0; i < usage->count; i++)
        if (usage->entries[i].is_newer)
            return fail(OUTCOME_REFUSED, "snapshot %s is from a newer gpusnap; use that version",
                        usage->entries[i].info.id);
    return 0;
}

static void choose_strays(struct usage *usage) {
    for (size_t i = 0; i < usage->count; i++)
        if (usage->entries[i].is_stray && !usage->entries[i].is_pinned)
            usage_set_dropped(usage, &usage->entries[i], true);
}

static uint64_t deadline_of(const struct pruning *pruning) {
    return monotonic_ns() + pruning->timeout_ms * NS_PER_MS;
}

static int collect(struct pruning *pruning, bool waits) {
    struct gc_options gc_options = {.deadline_ns = waits ? deadline_of(pruning) : 0};
    progress_show_wait("Pruning");
    int result = store_gc_with(pruning->prune.store, &gc_options);
    progress_clear();
    pruning->freed_bytes += gc_options.freed_bytes;
    if (gc_options.met_writer && waits)
        return fail(OUTCOME_RETRY,
                    "timed out waiting for the writers of %s, so no pack was freed; try again, or "
                    "with a longer --timeout",
                    pruning->prune.path);
    return result;
}

static int list_chunks(struct snapshot *snapshot, struct index *chunks) {
    struct referenced_chunks needs = {0};
    int result = referenced_chunks_find(snapshot, &needs);
    *chunks = needs.index;
    return result;
}

static void note_repacked(void *repacked, const char *id, int result) {
    if (result == 0)
        json_add(repacked, json_text(id));
    else if (result != -OUTCOME_MISSING)
        print_warning("snapshot %s was not repacked: %s", id, failure_text());
}

/* Returns 1 if that has left packs to collect. Root leaves it to a store's owner, since it makes
 * files. */
static int repack(struct pruning *pruning) {
    struct prune *prune = &pruning->prune;
    if (!store_is_owned_by(prune->store, geteuid()))
        return 0;
    CLEANUP(store_close_pointed) struct store *store = NULL;
    struct repack repack = {list_chunks, note_repacked, pruning->repacked,
                            .deadline_ns = deadline_of(pruning)};
    size_t before = json_array_size(pruning->repacked);
    TRY(store_open(prune->path, STORE_WRITE, &store));
    progress_show_wait("Repacking");
    int result = store_repack(store, &repack);
    progress_clear();
    pruning->written_bytes += repack.written_bytes;
    TRY(result);
    return repack.written_bytes || json_array_size(pruning->repacked) > before;
}

/* The first collection makes room for the repacking. */
static int free_space(struct pruning *pruning, bool waits) {
    struct prune *prune = &pruning->prune;
    for (size_t i = 0; i < prune->usage.count; i++)
        if (prune->usage.entries[i].is_dropped)
            pruning->freed_bytes += prune->usage.entries[i].file_bytes;
    scratch_stores_gc(prune->path);
    tmpdir_sweep_scratch(prune->path);
    tmpdir_sweep_images();
    staging_sweep(prune->path);
    TRY(collect(pruning, waits));
    int result = repack(pruning);
    TRY(result == 1 ? collect(pruning, waits) : result);
    usage_free(&prune->usage);
    prune->usage = (struct usage){0};
    return usage_read(&prune->usage, prune->store);
}

int command_prune(const struct arguments *arguments) {
    CLEANUP(pruning_free) struct pruning pruning = {.repacked = json_array()};
    struct prune *prune = &pruning.prune;
    TRY(arguments_timeout(arguments, &pruning.timeout_ms));
    TRY(prune_open(prune, arguments));
    TRY(check_none_is_newer(&prune->usage));
    if (prune->usage.lacks_marker && !prune->is_dry)
        TRY(make_marker(prune->path));
    /* No snapshot is to make room for dead bytes. */
    if (prune->usage.needed_bytes > prune->max_bytes && !prune->is_dry)
        TRY(free_space(&pruning, false));
    choose_strays(&prune->usage);
    TRY(prune_choose(prune));
    TRY(prune_forget(prune, NAMING_FORMER));
    AUTO_JSON json_t *document = prune_report(prune);

    int result = prune->is_dry ? 0 : free_space(&pruning, true);
    uint64_t freed_bytes = pruning.freed_bytes - MIN(pruning.written_bytes, pruning.freed_bytes);
    if (prune->is_dry)
        freed_bytes = usage_reclaimable(&prune->usage);
    json_put(document, "kept_bytes", json_count(prune->usage.needed_bytes));
    json_put(document, "freed_bytes", json_count(freed_bytes));
    json_put(document, "repacked", json_incref(pruning.repacked));
    if (output_is_json())
        print_json(TAKE(document));
    else
        print_line("%s %s; the snapshots that stay need %s", prune->is_dry ? "Would free" : "Freed",
                   size_text(freed_bytes).text, size_text(prune->usage.needed_bytes).text);
    prune_warn_of_unreadable(&prune->usage);
    KEEPING_FAILURE(json_decref(name_report_or_warn(prune->store)));
    return result < 0 ? result : prune_check_size(prune);
}
