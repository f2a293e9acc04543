/* `snapctl prune`: frees the space that no snapshot needs. */
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/base/tmpdir.h"
#include "tools/snapctl/commands/prune_selection.h"
#include "tools/snapctl/remote/staging.h"

/* Garbage collection locks that file, and opening a store for writing makes it. */
static int make_marker(const char *path) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    return store_open(path, STORE_WRITE, &store);
}

static void choose_strays(struct usage *usage) {
    for (size_t i = 0; i < usage->count; i++)
        if (snapshot_is_stray(&usage->entries[i].info) && !usage->entries[i].is_pinned)
            usage_set_dropped(usage, &usage->entries[i], true);
}

static int collect(const struct prune *prune, uint64_t timeout_ms, uint64_t *ret_freed_bytes) {
    struct gc_options gc_options = {.deadline_ns = monotonic_ns() + timeout_ms * NS_PER_MS};
    for (size_t i = 0; i < prune->usage.count; i++)
        if (prune->usage.entries[i].is_dropped)
            gc_options.freed_bytes += prune->usage.entries[i].file_bytes;
    progress_show_wait("Pruning");
    tmpdir_sweep_scratch(prune->path);
    staging_sweep(prune->path);
    int result = store_gc_with(prune->store, &gc_options);
    progress_clear();
    *ret_freed_bytes = gc_options.freed_bytes;
    if (gc_options.met_writer)
        return fail(OUTCOME_RETRY,
                    "timed out waiting for the writers of %s, so no pack was freed; try again, or "
                    "with a longer --timeout",
                    prune->path);
    if (gc_options.met_unreadable)
        return fail(OUTCOME_DAMAGED, "no pack was freed, since a snapshot has become unreadable");
    return result;
}

int command_prune(const struct arguments *arguments) {
    AUTO_PRUNE struct prune prune = {0};
    uint64_t timeout_ms;
    TRY(arguments_timeout(arguments, &timeout_ms));
    TRY(prune_open(&prune, arguments));
    TRY(prune_check_readable(&prune.usage));
    if (prune.usage.lacks_marker && !prune.is_dry)
        TRY(make_marker(prune.path));
    choose_strays(&prune.usage);
    TRY(prune_choose(&prune));
    TRY(prune_forget(&prune));
    AUTO_JSON json_t *document = prune_report(&prune);

    uint64_t freed_bytes = usage_reclaimable(&prune.usage);
    int result = prune.is_dry ? 0 : collect(&prune, timeout_ms, &freed_bytes);
    json_put(document, "freed_bytes", json_count(freed_bytes));
    if (output_is_json())
        print_json(TAKE(document));
    else
        print_line("%s %s; the snapshots that stay need %s", prune.is_dry ? "Would free" : "Freed",
                   size_text(freed_bytes).text, size_text(prune.usage.needed_bytes).text);
    return result < 0 ? result : prune_check_size(&prune);
}
