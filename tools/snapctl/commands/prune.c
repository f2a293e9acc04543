#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/base/tmpdir.h"
#include "tools/snapctl/commands/prune_selection.h"
#include "tools/snapctl/remote/staging.h"

/* The collector locks that file, and opening a store for writing makes it. */
static int make_marker(const char *path) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    return store_open(path, STORE_WRITE, &store);
}

static void choose_strays(struct ledger *ledger) {
    for (size_t i = 0; i < ledger->count; i++)
        if (snapshot_is_stray(&ledger->entries[i].info) && !ledger->entries[i].is_pinned)
            ledger_set_dropped(ledger, &ledger->entries[i], true);
}

static int collect(const struct cull *cull, uint64_t timeout_ms, uint64_t *ret_freed_bytes) {
    struct collection collection = {.deadline_ns = monotonic_ns() + timeout_ms * NS_PER_MS};
    for (size_t i = 0; i < cull->ledger.count; i++)
        if (cull->ledger.entries[i].is_dropped)
            collection.freed_bytes += cull->ledger.entries[i].file_bytes;
    progress_show_wait("Pruning");
    scratch_sweep(cull->path);
    staging_sweep(cull->path);
    int result = store_collect_as(cull->store, &collection);
    progress_clear();
    *ret_freed_bytes = collection.freed_bytes;
    if (collection.met_writer)
        return fail(OUTCOME_RETRY,
                    "timed out waiting for the writers of %s, so no pack was freed; try again, or "
                    "with a longer --timeout",
                    cull->path);
    if (collection.met_unreadable)
        return fail(OUTCOME_DAMAGED, "no pack was freed, since a snapshot has become unreadable");
    return result;
}

int command_prune(const struct arguments *arguments) {
    AUTO_CULL struct cull cull = {0};
    uint64_t timeout_ms;
    TRY(arguments_timeout(arguments, &timeout_ms));
    TRY(cull_open(&cull, arguments));
    TRY(cull_check_readable(&cull.ledger));
    if (cull.ledger.lacks_marker && !cull.is_dry)
        TRY(make_marker(cull.path));
    choose_strays(&cull.ledger);
    TRY(cull_choose(&cull));
    TRY(cull_forget(&cull));
    AUTO_JSON json_t *document = cull_report(&cull);

    uint64_t freed_bytes = ledger_reclaimable(&cull.ledger);
    int result = cull.is_dry ? 0 : collect(&cull, timeout_ms, &freed_bytes);
    json_put(document, "freed_bytes", json_count(freed_bytes));
    if (output_is_json())
        print_json(TAKE(document));
    else
        print_line("%s %s; the snapshots that stay need %s", cull.is_dry ? "Would free" : "Freed",
                   size_text(freed_bytes).text, size_text(cull.ledger.needed_bytes).text);
    return result < 0 ? result : cull_check_size(&cull);
}
