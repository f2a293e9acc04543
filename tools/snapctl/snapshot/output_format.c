#include "tools/snapctl/snapshot/output_format.h"

#include <inttypes.h>

#include "tools/snapctl/base/output.h"

#define LINE_WIDTH 62

const char *describe_kind(enum snapshot_kind kind) {
    return kind == SNAPSHOT_PROCESS ? "process" : "gpu";
}

json_t *describe_snapshot_json(const struct snapshot_info *info) {
    json_t *document = json_object();
    json_put(document, "id", json_text(info->id));
    json_put(document, "kind", json_string(describe_kind(info->kind)));
    json_put(document, "tag", json_text(info->tag));
    json_put(document, "created", json_string(utc_time_text(info->created_ns).text));
    json_put(document, "pid", json_count(info->pid));
    json_put(document, "command", json_text(info->command));
    json_put(document, "device", json_text(info->device_name));
    json_put(document, "driver_version", json_count(info->driver_version));
    json_put(document, "driver", json_text(info->driver_release));
    json_put(document, "capability", json_count(info->capability));
    json_put(document, "needed_bytes", json_count(info->needed_bytes));
    json_put(document, "engine", json_text(info->engine));
    json_put(document, "for_suspend", json_boolean(info->for_suspend));
    json_put(document, "reasons", json_lines(info->reasons));
    json_put(document, "device_bytes", json_count(info->device_bytes));
    json_put(document, "changed_bytes", json_count(info->changed_bytes));
    json_put(document, "stored_bytes", json_count(info->stored_bytes));
    return document;
}

json_t *describe_block_json(const struct block *block) {
    json_t *document = json_object();
    if (block->record->name)
        json_put(document, "name", json_text(block->record->name));
    json_put(document, "address", json_address(block->address));
    json_put(document, "size", json_count(block->size));
    return document;
}

json_t *describe_objects_json(const uint64_t counts[RECORD_TYPE_END]) {
    json_t *document = json_object();
    for (enum record_type type = RECORD_ARENA; type < RECORD_TYPE_END; type++) {
        AUTO_FREE char *key = must(strdup(record_type_name(type)));
        for (char *space; (space = strchr(key, ' '));)
            *space = '_';
        json_put(document, key, json_count(counts[type]));
    }
    return document;
}

static char *count_text(uint64_t count, const char *noun) {
    int length = (int)strlen(noun);
    if (count != 1 && noun[length - 1] == 'y')
        return text_format("%" PRIu64 " %.*sies", count, length - 1, noun);
    return text_format("%" PRIu64 " %s%s", count, noun, count == 1 ? "" : "s");
}

char *describe_objects(const uint64_t counts[RECORD_TYPE_END]) {
    char *text = NULL;
    for (enum record_type type = RECORD_CONTEXT; type < RECORD_TYPE_END; type++) {
        if (!counts[type] || type == RECORD_REGION) /* like the arena, not the program's own */
            continue;
        AUTO_FREE char *item = count_text(counts[type], record_type_name(type));
        AUTO_FREE char *before = TAKE(text);
        if (!before) {
            text = TAKE(item);
            continue;
        }
        const char *line = strrchr(before, '\n');
        bool fits = strlen(line ? line : before) + strlen(item) < LINE_WIDTH;
        text = text_format("%s,%c%s", before, fits ? ' ' : '\n', item);
    }
    return text ? text : must(strdup("none"));
}
