#include "tools/snapctl/commands/prune_selection.h"

#include "common/settings/settings.h"
#include "common/store/retention.h"
#include "tools/snapctl/snapshot/describe.h"

int cull_open(struct cull *cull, const struct arguments *arguments) {
    cull->is_dry = arguments->options[OPTION_DRY_RUN] != NULL;
    cull->max_bytes = UINT64_MAX;
    if (arguments->options[OPTION_KEEP_LAST])
        TRY(parse_keep(arguments->options[OPTION_KEEP_LAST], &cull->keep_last));
    if (arguments->options[OPTION_MAX_SIZE])
        TRY(parse_size(arguments->options[OPTION_MAX_SIZE], &cull->max_bytes));
    TRY(arguments_store(arguments, cull->path));
    /* Deleting creates nothing, so it works on a full disk, and for root in a user's store. */
    TRY(store_open(cull->path, STORE_READ, &cull->store));
    return ledger_take(&cull->ledger, cull->store);
}

void cull_free(struct cull *cull) {
    ledger_free(&cull->ledger);
    store_close(cull->store);
}

static bool is_listed(const struct ledger_entry *entry) {
    return !entry->is_unreadable && !entry->info.for_dump;
}

static void choose_by_size(struct cull *cull, const enum standing *standings) {
    struct ledger *ledger = &cull->ledger;
    size_t newest = 0, newest_safe = SIZE_MAX, end = 0;
    for (size_t i = 0; i < ledger->count; i++) {
        if (!is_listed(&ledger->entries[i]))
            continue;
        newest = i;
        /* A suspend's may not be on disk. */
        if (!ledger->entries[i].info.for_suspend && !ledger->entries[i].lacks_data)
            newest_safe = i;
    }
    AUTO_FREE bool *is_for_size = allocate(ledger->count, sizeof *is_for_size);
    for (; end < newest && ledger->needed_bytes > cull->max_bytes; end++) {
        struct ledger_entry *entry = &ledger->entries[end];
        is_for_size[end] = is_listed(entry) && !entry->is_pinned && !entry->is_dropped &&
                           standings[end] != STANDING_LAST_DUMP && end != newest_safe;
        if (is_for_size[end])
            ledger_set_dropped(ledger, entry, true);
    }

    bool cannot_fit = ledger->needed_bytes > cull->max_bytes;
    /* One whose packs all stay for others' sake would be lost for nothing. */
    for (struct ledger_entry *entry = ledger->entries; entry < ledger->entries + end; entry++)
        if (is_for_size[entry - ledger->entries] &&
            ledger_bytes_alone(ledger, entry) == entry->file_bytes &&
            (cannot_fit || ledger->needed_bytes + entry->file_bytes <= cull->max_bytes))
            ledger_set_dropped(ledger, entry, false);
}

/* A dump may yet fail, and what a killed one has left goes after an hour. So no snapshot makes room
 * for their parts. */
static void choose_by_size_without_parts(struct cull *cull, const enum standing *standings) {
    struct ledger *ledger = &cull->ledger;
    AUTO_FREE bool *is_aside = allocate(ledger->count, sizeof *is_aside);
    for (size_t i = 0; i < ledger->count; i++) {
        struct ledger_entry *entry = &ledger->entries[i];
        is_aside[i] = entry->info.for_dump && !entry->is_dropped;
        if (is_aside[i])
            ledger_set_dropped(ledger, entry, true);
    }
    choose_by_size(cull, standings);
    for (size_t i = 0; i < ledger->count; i++)
        if (is_aside[i])
            ledger_set_dropped(ledger, &ledger->entries[i], false);
}

int cull_choose(struct cull *cull) {
    struct ledger *ledger = &cull->ledger;
    AUTO_FREE struct snapshot_info *infos = allocate(ledger->count, sizeof *infos);
    AUTO_FREE enum standing *standings = allocate(ledger->count, sizeof *standings);
    AUTO_FREE bool *are_broken = allocate(ledger->count, sizeof *are_broken);
    for (size_t i = 0; i < ledger->count; i++) {
        infos[i] = ledger->entries[i].info;
        are_broken[i] = ledger->entries[i].lacks_data;
    }
    TRY(retention_judge((struct retention){cull->keep_last, .floor = 1}, infos, are_broken,
                        ledger->count, standings));
    for (size_t i = 0; i < ledger->count; i++)
        if (standings[i] == STANDING_SURPLUS && !ledger->entries[i].is_pinned)
            ledger_set_dropped(ledger, &ledger->entries[i], true);
    choose_by_size_without_parts(cull, standings);
    return 0;
}

int cull_forget(struct cull *cull) {
    bool met_pin = false;
    for (size_t i = 0; i < cull->ledger.count && !cull->is_dry; i++) {
        struct ledger_entry *entry = &cull->ledger.entries[i];
        int result = entry->is_dropped ? store_forget(cull->store, entry->info.id) : 0;
        if (result != -OUTCOME_REFUSED) {
            TRY(result);
            continue;
        }
        met_pin = true;
        ledger_set_dropped(&cull->ledger, entry, false);
    }
    return met_pin;
}

json_t *cull_report(const struct cull *cull) {
    const char *verb = cull->is_dry ? "Would forget" : "Forgot";
    json_t *ids = json_array();
    for (size_t i = 0; i < cull->ledger.count; i++) {
        const struct ledger_entry *entry = &cull->ledger.entries[i];
        const struct snapshot_info *info = &entry->info;
        if (!entry->is_dropped)
            continue;
        json_add(ids, json_text(info->id));
        if (output_is_json())
            continue;
        if (entry->is_unreadable)
            print_line("%s %s, whose file is unreadable", verb, info->id);
        else
            print_line("%s %s  %s  %s%s%s", verb, info->id, local_time_text(info->created_ns).text,
                       describe_kind(info->kind), *info->tag ? "  " : "", info->tag);
    }
    return json_pack("{sbsoso}", "dry_run", cull->is_dry, "forgotten", ids, "kept_bytes",
                     json_count(cull->ledger.needed_bytes));
}

int cull_check_size(const struct cull *cull) {
    if (cull->ledger.needed_bytes <= cull->max_bytes)
        return 0;
    return fail(OUTCOME_RETRY,
                "the snapshots that must stay take %s, which is over %s: they are the newest, the "
                "last dumps, the pinned and the parts of recent dumps; `snapctl du` lists them",
                size_text(cull->ledger.needed_bytes).text, size_text(cull->max_bytes).text);
}

int cull_check_readable(const struct ledger *ledger) {
    for (const struct ledger_entry *entry = ledger->entries; ledger->unreadable_count; entry++) {
        if (!entry->is_unreadable || entry->is_dropped)
            continue;
        if (entry->is_newer)
            return fail(OUTCOME_REFUSED,
                        "no pack can be freed, since snapshot %s is from a newer gpusnap and may "
                        "need any of them; use that version",
                        entry->info.id);
        return fail(OUTCOME_DAMAGED,
                    "no pack can be freed, since the unreadable snapshot %s may need any of "
                    "them; `snapctl list` says why, and `snapctl forget %s` gives it up",
                    entry->info.id, entry->info.id);
    }
    return 0;
}
