#include "tools/snapctl/base/table.h"
#include "tools/snapctl/commands/prune_selection.h"
#include "tools/snapctl/snapshot/describe.h"
#include "tools/snapctl/snapshot/pins.h"

static const char *kind_of(const struct ledger_entry *entry) {
    if (entry->is_unreadable)
        return "unreadable";
    return entry->info.for_dump ? "part" : describe_kind(entry->info.kind);
}

static json_t *usage_json(const char *path, const struct ledger *ledger, const json_t *pins) {
    json_t *snapshots = json_array();
    for (size_t i = 0; i < ledger->count; i++) {
        const struct ledger_entry *entry = &ledger->entries[i];
        json_t *holders = json_object_get(pins, entry->info.id);
        json_add(snapshots, json_pack("{sssssosososbso}", "id", entry->info.id, "kind",
                                      kind_of(entry), "tag", json_text(entry->info.tag), "bytes",
                                      json_count(ledger_bytes(ledger, entry)), "alone_bytes",
                                      json_count(ledger_bytes_alone(ledger, entry)), "pinned",
                                      entry->is_pinned, "pinned_by",
                                      holders ? json_incref(holders) : json_array()));
    }
    return json_pack("{sososososbso}", "store", json_text(path), "total_bytes",
                     json_count(ledger->total_bytes), "reclaimable_bytes",
                     json_count(ledger_reclaimable(ledger)), "pinned_bytes",
                     json_count(ledger->pinned_bytes), "being_written", ledger->is_being_written,
                     "snapshots", snapshots);
}

static void print_usage(const char *path, const struct ledger *ledger, const json_t *pins) {
    struct table table = {.layout = "<<<>>><"};
    table_row(&table, "ID", "KIND", "TAG", "DEVICE", "NEEDS", "ALONE", "PINNED BY");
    for (size_t i = 0; i < ledger->count; i++) {
        const struct ledger_entry *entry = &ledger->entries[i];
        AUTO_FREE char *holders = entry->is_pinned ? pins_text(pins, entry->info.id) : NULL;
        table_row(&table, entry->info.id, kind_of(entry), or_dash(entry->info.tag),
                  size_text(entry->info.device_bytes).text,
                  size_text(ledger_bytes(ledger, entry)).text,
                  size_text(ledger_bytes_alone(ledger, entry)).text, or_dash(holders));
    }
    table_print(&table, stdout);
    putchar('\n');

    uint64_t reclaimable = ledger_reclaimable(ledger);
    struct table sums = {.layout = "><"};
    AUTO_FREE char *place = text_format("in %s", path);
    table_row(&sums, size_text(ledger->total_bytes).text, place);
    table_row(&sums, size_text(reclaimable).text,
              ledger->is_being_written ? "can be reclaimed, or is being written now"
                                       : "can be reclaimed by `snapctl prune`");
    table_row(&sums, size_text(ledger->total_bytes - reclaimable - ledger->pinned_bytes).text,
              "more, if snapshots are forgotten first");
    table_row(&sums, size_text(ledger->pinned_bytes).text, "is pinned");
    table_print(&sums, stdout);
}

int command_du(const struct arguments *arguments) {
    AUTO_CULL struct cull cull = {0};
    TRY(cull_open(&cull, arguments));
    AUTO_JSON json_t *pins = pins_find(&cull.ledger);
    if (output_is_json())
        print_json(usage_json(cull.path, &cull.ledger, pins));
    else
        print_usage(cull.path, &cull.ledger, pins);
    if (cull_check_readable(&cull.ledger) < 0)
        print_warning("%s", failure_text());
    return 0;
}
