/* `snapctl diff`: compares two snapshots. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/snapshot/compare.h"
#include "tools/snapctl/snapshot/output_format.h"

static const char *const change_names[CHANGE_KIND_COUNT] = {"added", "removed", "resized",
                                                            "changed"};

struct difference {
    struct stored before, after;
    uint64_t counts_before[RECORD_TYPE_END], counts_after[RECORD_TYPE_END];
    struct changes changes[COUNT_OF(block_kinds)];
    struct map map;
};

static void difference_free(struct difference *difference) {
    for (size_t i = 0; i < COUNT_OF(block_kinds); i++)
        free(difference->changes[i].items);
    stored_close(&difference->before);
    stored_close(&difference->after);
}

static uint64_t device_changes(const struct difference *difference) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < DEVICE_BLOCK_KINDS; i++)
        bytes += difference->changes[i].changed_bytes;
    return bytes;
}

static json_t *changes_json(const struct changes *changes) {
    json_t *document = json_pack("{so}", "changed_bytes", json_count(changes->changed_bytes));
    for (size_t kind = 0; kind < CHANGE_KIND_COUNT; kind++)
        json_put(document, change_names[kind], json_array());
    for (size_t i = 0; i < changes->count; i++) {
        const struct change *change = &changes->items[i];
        json_t *item = describe_block_json(&change->block);
        if (change->kind == CHANGE_RESIZED)
            json_put(item, "old_size", json_count(change->old_size));
        json_put(item, "changed_bytes", json_count(change->changed_bytes));
        json_add(json_object_get(document, change_names[change->kind]), item);
    }
    return document;
}

static json_t *difference_json(const struct difference *difference) {
    json_t *document = json_object();
    json_put(document, "from", json_text(difference->before.info->id));
    json_put(document, "to", json_text(difference->after.info->id));
    json_put(document, "device_bytes", json_count(difference->after.info->device_bytes));
    json_put(document, "changed_bytes", json_count(device_changes(difference)));
    for (size_t i = 0; i < COUNT_OF(block_kinds); i++)
        json_put(document, block_kinds[i].key, changes_json(&difference->changes[i]));
    json_put(document, "map", memory_map_json(&difference->map, difference->before.info->id));
    json_put(document, "objects",
             json_pack("{soso}", "from", describe_objects_json(difference->counts_before), "to",
                       describe_objects_json(difference->counts_after)));
    return document;
}

static char *change_note(const struct change *change) {
    struct size_text changed = size_text(change->changed_bytes);
    if (change->kind == CHANGE_RESIZED)
        return text_format("was %s; %s changed", size_text(change->old_size).text, changed.text);
    return change->kind == CHANGE_CHANGED ? text_format("%s changed", changed.text) : NULL;
}

static void print_changes(const char *title, const struct changes *changes) {
    if (!changes->count)
        return;
    size_t counts[CHANGE_KIND_COUNT] = {0};
    struct table table = {.layout = "<<><<", .indent = 2, .limit = TABLE_ROWS_SHOWN};
    for (size_t i = 0; i < changes->count; i++) {
        const struct change *change = &changes->items[i];
        AUTO_FREE char *note = change_note(change);
        table_row(&table, change_names[change->kind], address_text(change->block.address).text,
                  size_text(change->block.size).text, note, change->block.record->name);
        counts[change->kind]++;
    }

    printf("\n%s", title);
    const char *separator = ":";
    for (size_t kind = 0; kind < CHANGE_KIND_COUNT; kind++)
        if (counts[kind]) {
            printf("%s %zu %s", separator, counts[kind], change_names[kind]);
            separator = ",";
        }
    putchar('\n');
    table_print(&table, stdout);
}

static void print_counts(const uint64_t *before, const uint64_t *after) {
    struct table table = {.layout = "<><>", .indent = 2};
    for (enum record_type type = RECORD_ARENA; type < RECORD_TYPE_END; type++)
        if (before[type] != after[type])
            table_row(&table, record_type_name(type), number_text(before[type]).text, "->",
                      number_text(after[type]).text);
    if (table.row_count)
        puts("\nObjects");
    table_print(&table, stdout);
}

static void print_difference(const struct difference *difference) {
    print_line("%s -> %s: %s of %s of device memory changed", difference->before.info->id,
               difference->after.info->id, size_text(device_changes(difference)).text,
               size_text(difference->after.info->device_bytes).text);
    memory_map_print(&difference->map, difference->before.info->id, stdout);
    for (size_t i = 0; i < COUNT_OF(block_kinds); i++)
        print_changes(block_kinds[i].title, &difference->changes[i]);
    print_counts(difference->counts_before, difference->counts_after);
}

int command_diff(const struct arguments *arguments) {
    char store[PATH_MAX];
    CLEANUP(difference_free) struct difference difference = {0};
    TRY(arguments_store(arguments, store));
    TRY(stored_open(store, arguments->operands[0], &difference.before));
    TRY(stored_open(store, arguments->operands[1], &difference.after));
    log_count_objects(&difference.before.log, difference.counts_before);
    log_count_objects(&difference.after.log, difference.counts_after);
    for (size_t i = 0; i < COUNT_OF(block_kinds); i++)
        TRY(compare_blocks(&difference.before, &difference.after, block_kinds[i].type,
                           i < DEVICE_BLOCK_KINDS ? &difference.map : NULL,
                           &difference.changes[i]));

    if (output_is_json())
        print_json(difference_json(&difference));
    else
        print_difference(&difference);
    return 0;
}
