#include "tools/snapctl/commands/prune_selection.h"

#include "common/settings/parse_values.h"
#include "common/store/retention.h"
#include "tools/snapctl/snapshot/output_format.h"

int prune_open(struct prune *prune, const struct arguments *arguments) {
    prune->is_dry = arguments->options[OPTION_DRY_RUN] != NULL;
    prune->max_bytes = UINT64_MAX;
    if (arguments->options[OPTION_KEEP_LAST])
        TRY(parse_keep(arguments->options[OPTION_KEEP_LAST], &prune->keep_last));
    if (arguments->options[OPTION_MAX_SIZE])
        TRY(parse_size(arguments->options[OPTION_MAX_SIZE], &prune->max_bytes));
    TRY(arguments_store(arguments, prune->path));
    /* Deleting creates nothing, so it works on a full disk, and for root in a user's store. */
    TRY(store_open(prune->path, STORE_READ, &prune->store));
    return usage_read(&prune->usage, prune->store);
}

void prune_free(struct prune *prune) {
    usage_free(&prune->usage);
    store_close(prune->store);
}

static bool is_listed(const struct usage_entry *entry) {
    return !entry->is_unreadable && !entry->info.for_dump;
}

static void choose_by_size(struct prune *prune, const enum retention_verdict *standings) {
    struct usage *usage = &prune->usage;
    size_t newest = 0, newest_safe = SIZE_MAX, end = 0;
    for (size_t i = 0; i < usage->count; i++) {
        if (!is_listed(&usage->entries[i]))
            continue;
        newest = i;
        /* A suspend's may not be on disk. */
        if (!usage->entries[i].info.for_suspend && !usage->entries[i].lacks_data)
            newest_safe = i;
    }
    AUTO_FREE bool *is_for_size = allocate(usage->count, sizeof *is_for_size);
    for (; end < newest && usage->needed_bytes > prune->max_bytes; end++) {
        struct usage_entry *entry = &usage->entries[end];
        is_for_size[end] = is_listed(entry) && !entry->is_pinned && !entry->is_dropped &&
                           standings[end] != RETENTION_LAST_DUMP && end != newest_safe;
        if (is_for_size[end])
            usage_set_dropped(usage, entry, true);
    }

    bool cannot_fit = usage->needed_bytes > prune->max_bytes;
    /* One whose packs all stay for others' sake would be lost for nothing. */
    for (struct usage_entry *entry = usage->entries; entry < usage->entries + end; entry++)
        if (is_for_size[entry - usage->entries] &&
            usage_bytes_alone(usage, entry) == entry->file_bytes &&
            (cannot_fit || usage->needed_bytes + entry->file_bytes <= prune->max_bytes))
            usage_set_dropped(usage, entry, false);
}

/* A dump may yet fail, and what a killed one has left goes after an hour. So no snapshot makes room
 * for their parts. */
static void choose_by_size_without_parts(struct prune *prune,
                                         const enum retention_verdict *standings) {
    struct usage *usage = &prune->usage;
    AUTO_FREE bool *is_aside = allocate(usage->count, sizeof *is_aside);
    for (size_t i = 0; i < usage->count; i++) {
        struct usage_entry *entry = &usage->entries[i];
        is_aside[i] = entry->info.for_dump && !entry->is_dropped;
        if (is_aside[i])
            usage_set_dropped(usage, entry, true);
    }
    choose_by_size(prune, standings);
    for (size_t i = 0; i < usage->count; i++)
        if (is_aside[i])
            usage_set_dropped(usage, &usage->entries[i], false);
}

int prune_choose(struct prune *prune) {
    struct usage *usage = &prune->usage;
    AUTO_FREE struct snapshot_info *infos = allocate(usage->count, sizeof *infos);
    AUTO_FREE enum retention_verdict *standings = allocate(usage->count, sizeof *standings);
    AUTO_FREE bool *are_broken = allocate(usage->count, sizeof *are_broken);
    for (size_t i = 0; i < usage->count; i++) {
        infos[i] = usage->entries[i].info;
        are_broken[i] = usage->entries[i].lacks_data;
    }
    TRY(retention_judge((struct retention){prune->keep_last, .floor = 1}, infos, are_broken,
                        usage->count, standings));
    for (size_t i = 0; i < usage->count; i++)
        if (standings[i] == RETENTION_SURPLUS && !usage->entries[i].is_pinned)
            usage_set_dropped(usage, &usage->entries[i], true);
    choose_by_size_without_parts(prune, standings);
    return 0;
}

int prune_forget(struct prune *prune) {
    bool met_pin = false;
    for (size_t i = 0; i < prune->usage.count && !prune->is_dry; i++) {
        struct usage_entry *entry = &prune->usage.entries[i];
        int result = entry->is_dropped ? store_forget(prune->store, entry->info.id) : 0;
        if (result != -OUTCOME_REFUSED) {
            TRY(result);
            continue;
        }
        met_pin = true;
        usage_set_dropped(&prune->usage, entry, false);
    }
    return met_pin;
}

json_t *prune_report(const struct prune *prune) {
    const char *verb = prune->is_dry ? "Would forget" : "Forgot";
    json_t *ids = json_array();
    for (size_t i = 0; i < prune->usage.count; i++) {
        const struct usage_entry *entry = &prune->usage.entries[i];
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
    return json_pack("{sbsoso}", "dry_run", prune->is_dry, "forgotten", ids, "kept_bytes",
                     json_count(prune->usage.needed_bytes));
}

int prune_check_size(const struct prune *prune) {
    if (prune->usage.needed_bytes <= prune->max_bytes)
        return 0;
    return fail(OUTCOME_RETRY,
                "the snapshots that must stay take %s, which is over %s: they are the newest, the "
                "last dumps, the pinned and the parts of recent dumps; `snapctl du` lists them",
                size_text(prune->usage.needed_bytes).text, size_text(prune->max_bytes).text);
}

int prune_check_readable(const struct usage *usage) {
    for (const struct usage_entry *entry = usage->entries; usage->unreadable_count; entry++) {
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
