/* `snapctl show`: describes a snapshot. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/snapshot/compare.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/name_report.h"
#include "tools/snapctl/snapshot/output_format.h"

static void print_info(const struct snapshot_info *info, const json_t *names,
                       const uint64_t counts[RECORD_TYPE_END]) {
    AUTO_FREE char *objects = describe_objects(counts);
    AUTO_FREE char *kind = text_format("%s%s", describe_kind(info->kind),
                                       info->for_suspend ? ", taken for a suspend" : "");
    AUTO_FREE char *device =
        text_format("%s, with driver %s for CUDA %s", or_dash(info->device_name),
                    or_dash(info->driver_release), cuda_version_text(info->driver_version).text);
    AUTO_FREE char *label = name_report_label(names, info);
    struct table table = {.layout = "<<"};
    table_row(&table, "Snapshot", info->id);
    table_row(&table, "Kind", kind);
    table_row(&table, "Tag", label);
    table_row(&table, "Created", local_time_text(info->created_ns).text);
    table_row(&table, "Process", number_text(info->pid).text);
    table_row(&table, "Command", or_dash(info->command));
    table_row(&table, "GPU", device);
    table_row(&table, "Device memory", size_text(info->device_bytes).text);
    table_row(&table, "Needs", size_text(info->needed_bytes).text);
    table_row(&table, "Engine", or_dash(info->engine));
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

static json_t *files_json(const json_t *metadata) {
    const json_t *files = json_object_get(metadata, "files");
    json_t *documents = json_array();
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        AUTO_FREE char *path = path_from_json(json_object_get(file, "path"));
        json_add(documents, json_pack("{sososb}", "path", json_text(path), "size",
                                      json_count(json_number(file, "size")), "travels",
                                      json_is_true(json_object_get(file, "travels"))));
    }
    return documents;
}

static void print_metadata(const json_t *metadata) {
    const json_t *gpus = json_object_get(json_object_get(metadata, "host"), "gpus");
    struct table table = {.layout = "<<<", .indent = 2};
    for (size_t i = 0; i < json_array_size(gpus); i++) {
        const json_t *gpu = json_array_get(gpus, i);
        table_row(&table, json_string_value(json_object_get(gpu, "uuid")),
                  json_string_value(json_object_get(gpu, "bus")),
                  json_string_value(json_object_get(gpu, "name")));
    }
    printf("\nGPUs of its host\n");
    table_print(&table, stdout);

    AUTO_JSON json_t *files = files_json(metadata);
    table = (struct table){.layout = "<><", .indent = 2, .limit = TABLE_ROWS_SHOWN};
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        table_row(&table, json_is_true(json_object_get(file, "travels")) ? "travels" : "compared",
                  size_text(json_number(file, "size")).text,
                  json_string_value(json_object_get(file, "path")));
    }
    printf("\nFiles\n");
    table_print(&table, stdout);
}

static int draw_alone(const struct stored *stored, struct map *map) {
    for (size_t i = 0; i < DEVICE_BLOCK_KINDS; i++)
        TRY(compare_with_nothing(stored, block_kinds[i].type, map));
    return 0;
}

/* Changes the map and the id only if there is an earlier snapshot to compare it with. */
static int redraw_against_earlier(const char *store, const struct stored *stored, struct map *map,
                                  char against[SNAPSHOT_ID_SIZE]) {
    AUTO_STORED struct stored earlier = {0};
    TRY(stored_open_earlier(store, stored->info, &earlier));
    if (!earlier.info)
        return 0;
    struct map compared = {0};
    for (size_t i = 0; i < DEVICE_BLOCK_KINDS; i++) {
        struct changes changes = {0};
        int result = compare_blocks(&earlier, stored, block_kinds[i].type, &compared, &changes);
        free(changes.items);
        TRY(result);
    }
    *map = compared;
    memcpy(against, earlier.info->id, SNAPSHOT_ID_SIZE);
    return 0;
}

int command_show(const struct arguments *arguments) {
    char store[PATH_MAX];
    AUTO_STORED struct stored stored = {0};
    TRY(arguments_store(arguments, store));
    TRY(stored_open(store, arguments->operands[0], &stored));
    CLEANUP(store_close_pointed) struct store *opened = NULL;
    TRY(store_open(store, STORE_READ, &opened));
    AUTO_JSON json_t *names = name_report_or_warn(opened);
    uint64_t counts[RECORD_TYPE_END];
    log_count_objects(&stored.log, counts);
    AUTO_JSON json_t *metadata = NULL;
    if (stored.info->kind == SNAPSHOT_PROCESS)
        TRY(metadata_load(stored.snapshot, &metadata));
    /* Damage to either snapshot must not hide what else is known. */
    struct map map = {0};
    char against[SNAPSHOT_ID_SIZE] = "";
    bool drawn = draw_alone(&stored, &map) == 0;
    if (!drawn)
        print_warning("cannot draw its memory: %s", failure_text());
    else if (redraw_against_earlier(store, &stored, &map, against) < 0)
        print_warning("cannot compare it with the process's earlier snapshot: %s", failure_text());

    if (!output_is_json()) {
        print_info(stored.info, names, counts);
        if (drawn)
            memory_map_print(&map, *against ? against : NULL, stdout);
        for (size_t i = 0; i < COUNT_OF(block_kinds); i++)
            print_blocks(&stored.log, &block_kinds[i]);
        if (metadata)
            print_metadata(metadata);
        return 0;
    }
    json_t *document = describe_snapshot_json(stored.info);
    name_report_add(names, stored.info->id, document);
    json_put(document, "objects", describe_objects_json(counts));
    json_put(document, "map", drawn ? memory_map_json(&map, against) : json_null());
    for (size_t i = 0; i < COUNT_OF(block_kinds); i++)
        json_put(document, block_kinds[i].key, blocks_json(&stored.log, block_kinds[i].type));
    if (metadata) {
        json_put(document, "host", json_incref(json_object_get(metadata, "host")));
        json_put(document, "files", files_json(metadata));
    }
    print_json(document);
    return 0;
}
