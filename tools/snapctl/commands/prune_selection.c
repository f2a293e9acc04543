#include "tools/snapctl/commands/prune_selection.h"

#include "common/settings/parse_values.h"
#include "common/store/retention.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/progress.h"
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

/* The newest that is whole and on disk, which a suspend's may not be; or else 0. */
static int find_newest_safe(struct usage *usage, size_t *ret_number) {
    int is_safe = 0;
    for (*ret_number = usage->count; *ret_number && !is_safe;) {
        const struct usage_entry *entry = &usage->entries[--*ret_number];
        if (usage_is_listed(entry) && !entry->is_dropped && !entry->info.for_suspend)
            is_safe = usage_is_whole(usage, entry, false);
    }
    return MIN(is_safe, 0);
}

static int choose_by_size(struct prune *prune) {
    struct usage *usage = &prune->usage;
    if (usage->needed_bytes <= prune->max_bytes)
        return 0;
    size_t newest = 0, newest_safe, end = 0;
    for (size_t i = 0; i < usage->count; i++)
        if (usage_is_listed(&usage->entries[i]) && !usage->entries[i].is_dropped)
            newest = i;
    TRY(find_newest_safe(usage, &newest_safe));
    TRY(retention_find_last_dumps(usage));
    AUTO_FREE bool *is_for_size = allocate(usage->count, sizeof *is_for_size);
    for (; end < newest && usage->needed_bytes > prune->max_bytes; end++) {
        struct usage_entry *entry = &usage->entries[end];
        is_for_size[end] = usage_is_listed(entry) && !entry->is_pinned && !entry->is_dropped &&
                           !entry->naming && !entry->is_last_dump &&
                           (end < newest_safe || entry->info.for_suspend);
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
    return 0;
}

/* A dump may yet fail, and an unreadable snapshot may be given up. So no snapshot makes room for
 * what only those need. */
static int choose_by_size_among_listed(struct prune *prune) {
    struct usage *usage = &prune->usage;
    AUTO_FREE bool *is_aside = allocate(usage->count, sizeof *is_aside);
    for (size_t i = 0; i < usage->count; i++) {
        struct usage_entry *entry = &usage->entries[i];
        is_aside[i] = !usage_is_listed(entry) && !entry->is_dropped;
        if (is_aside[i])
            usage_set_dropped(usage, entry, true);
    }
    int result = choose_by_size(prune);
    for (size_t i = 0; i < usage->count; i++)
        if (is_aside[i])
            usage_set_dropped(usage, &usage->entries[i], false);
    return result;
}

int prune_choose(struct prune *prune) {
    progress_show_wait("Checking what stays");
    int result = retention_choose(&prune->usage, (struct retention){.count = prune->keep_last});
    if (result == 0)
        result = choose_by_size_among_listed(prune);
    progress_clear();
    return result;
}

int prune_forget(struct prune *prune, enum naming kept) {
    bool met_pin = false;
    for (size_t i = 0; i < prune->usage.count && !prune->is_dry; i++) {
        struct usage_entry *entry = &prune->usage.entries[i];
        int result = entry->is_dropped ? forget_snapshot(prune->store, &entry->info, kept) : 0;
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
                "last dumps, the named, the pinned, the unreadable and the parts of dumps under "
                "way; `snapctl "
                "du` lists them",
                size_text(prune->usage.needed_bytes).text, size_text(prune->max_bytes).text);
}

void prune_warn_of_unreadable(const struct usage *usage) {
    for (size_t i = 0; i < usage->count; i++) {
        const struct usage_entry *entry = &usage->entries[i];
        const char *id = entry->info.id;
        if (entry->is_unreadable && !entry->is_dropped && !entry->is_newer)
            print_warning("the unreadable snapshot %s keeps the packs that are older, %s of them "
                          "alone; `snapctl list` says why, and `snapctl forget %s` gives it up",
                          id, size_text(usage_bytes_alone(usage, entry)).text, id);
        else if (entry->is_unreadable && !entry->is_dropped)
            print_warning("snapshot %s is from a newer gpusnap, and keeps the packs that are older",
                          id);
    }
}
