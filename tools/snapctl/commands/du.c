/* `snapctl du`: shows what takes space in the store. */
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/commands/prune_selection.h"
#include "tools/snapctl/snapshot/name_report.h"
#include "tools/snapctl/snapshot/output_format.h"
#include "tools/snapctl/snapshot/pin_holders.h"

static const char *kind_of(const struct usage_entry *entry) {
    if (entry->is_unreadable)
        return "unreadable";
    return entry->info.for_dump ? "part" : describe_kind(entry->info.kind);
}

static json_t *usage_json(const char *path, const struct usage *usage, const json_t *pins,
                          const json_t *names) {
    json_t *snapshots = json_array();
    for (size_t i = 0; i < usage->count; i++) {
        const struct usage_entry *entry = &usage->entries[i];
        json_t *holders = json_object_get(pins, entry->info.id);
        json_add(snapshots,
                 json_pack("{sssssosososbso}", "id", entry->info.id, "kind", kind_of(entry), "tag",
                           json_text(entry->info.tag), "bytes",
                           json_count(usage_bytes(usage, entry)), "alone_bytes",
                           json_count(usage_bytes_alone(usage, entry)), "pinned", entry->is_pinned,
                           "pinned_by", holders ? json_incref(holders) : json_array()));
        name_report_add(names, entry->info.id, json_array_get(snapshots, i));
    }
    return json_pack("{sososososbso}", "store", json_text(path), "total_bytes",
                     json_count(usage->total_bytes), "reclaimable_bytes",
                     json_count(usage_reclaimable(usage)), "pinned_bytes",
                     json_count(usage->pinned_bytes), "being_written", usage->is_being_written,
                     "snapshots", snapshots);
}

static void print_usage(const char *path, const struct usage *usage, const json_t *pins,
                        const json_t *names) {
    struct table table = {.layout = "<<<>>><"};
    table_row(&table, "ID", "KIND", "TAG", "DEVICE", "NEEDS", "ALONE", "PINNED BY");
    for (size_t i = 0; i < usage->count; i++) {
        const struct usage_entry *entry = &usage->entries[i];
        AUTO_FREE char *holders = entry->is_pinned ? pins_text(pins, entry->info.id) : NULL;
        AUTO_FREE char *label = name_report_label(names, &entry->info);
        table_row(&table, entry->info.id, kind_of(entry), label,
                  size_text(entry->info.device_bytes).text,
                  size_text(usage_bytes(usage, entry)).text,
                  size_text(usage_bytes_alone(usage, entry)).text, or_dash(holders));
    }
    table_print(&table, stdout);
    putchar('\n');

    uint64_t reclaimable = usage_reclaimable(usage);
    struct table sums = {.layout = "><"};
    AUTO_FREE char *place = text_format("in %s", path);
    table_row(&sums, size_text(usage->total_bytes).text, place);
    table_row(&sums, size_text(reclaimable).text,
              usage->is_being_written ? "can be reclaimed, or is being written now"
                                      : "can be reclaimed by `snapctl prune`");
    table_row(&sums, size_text(usage->total_bytes - reclaimable - usage->pinned_bytes).text,
              "more, if snapshots are forgotten first");
    table_row(&sums, size_text(usage->pinned_bytes).text, "is pinned");
    table_print(&sums, stdout);
}

int command_du(const struct arguments *arguments) {
    AUTO_PRUNE struct prune prune = {0};
    TRY(prune_open(&prune, arguments));
    AUTO_JSON json_t *pins = pins_find(&prune.usage);
    AUTO_JSON json_t *names = name_report_or_warn(prune.store);
    if (output_is_json())
        print_json(usage_json(prune.path, &prune.usage, pins, names));
    else
        print_usage(prune.path, &prune.usage, pins, names);
    prune_warn_of_unreadable(&prune.usage);
    return 0;
}
