#include "tools/snapctl/cli/arguments.h"
#include "tools/snapctl/print/output.h"
#include "tools/snapctl/print/table.h"
#include "tools/snapctl/stored/describe.h"

static void print_info(const struct snapshot_info *info, const uint64_t counts[RECORD_TYPE_END]) {
    AUTO_FREE char *objects = describe_objects(counts);
    AUTO_FREE char *kind = text_format("%s%s", describe_kind(info->kind),
                                       info->for_suspend ? ", taken for a suspend" : "");
    AUTO_FREE char *device = text_format("%s, with a CUDA %s driver", or_dash(info->device_name),
                                         cuda_version_text(info->driver_version).text);
    struct table table = {.layout = "<<"};
    table_row(&table, "Snapshot", info->id);
    table_row(&table, "Kind", kind);
    table_row(&table, "Tag", or_dash(info->tag));
    table_row(&table, "Created", local_time_text(info->created_ns).text);
    table_row(&table, "Process", number_text(info->pid).text);
    table_row(&table, "Command", or_dash(info->command));
    table_row(&table, "GPU", device);
    table_row(&table, "Device memory", size_text(info->device_bytes).text);
    table_row(&table, "Changed", size_text(info->changed_bytes).text);
    table_row(&table, "Stored", size_text(info->stored_bytes).text);
    table_add_lines(&table, "Objects", objects);
    table_add_lines(&table, "Cannot replay", info->reasons);
    table_print(&table, stdout);
}

static void print_blocks(const struct log *log, const struct block_kind *kind) {
    size_t count;
    AUTO_FREE struct block *blocks = log_blocks(log, kind->type, &count);
    if (!count)
        return;
    struct table table = {.layout = "<><", .indent = 2, .limit = TABLE_ROWS_SHOWN};
    for (size_t i = 0; i < count; i++)
        table_row(&table, address_text(blocks[i].address).text, size_text(blocks[i].size).text,
                  blocks[i].record->name);
    printf("\n%s\n", kind->title);
    table_print(&table, stdout);
}

static json_t *blocks_json(const struct log *log, enum record_type type) {
    size_t count;
    AUTO_FREE struct block *blocks = log_blocks(log, type, &count);
    json_t *documents = json_array();
    for (size_t i = 0; i < count; i++)
        json_add(documents, describe_block_json(&blocks[i]));
    return documents;
}

int command_show(const struct arguments *arguments) {
    char store[PATH_MAX];
    AUTO_STORED struct stored stored = {0};
    TRY(arguments_store(arguments, store));
    TRY(stored_open(store, arguments->operands[0], &stored));
    uint64_t counts[RECORD_TYPE_END];
    log_count_objects(&stored.log, counts);

    if (!output_is_json()) {
        print_info(stored.info, counts);
        for (size_t i = 0; i < COUNT_OF(block_kinds); i++)
            print_blocks(&stored.log, &block_kinds[i]);
        return 0;
    }
    json_t *document = describe_snapshot_json(stored.info);
    json_put(document, "objects", describe_objects_json(counts));
    for (size_t i = 0; i < COUNT_OF(block_kinds); i++)
        json_put(document, block_kinds[i].key, blocks_json(&stored.log, block_kinds[i].type));
    print_json(document);
    return 0;
}
