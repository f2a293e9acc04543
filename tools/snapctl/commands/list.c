#include "tools/snapctl/cli/arguments.h"
#include "tools/snapctl/print/output.h"
#include "tools/snapctl/print/table.h"
#include "tools/snapctl/stored/describe.h"

static void warn_of_damage(const char *id, void *context) {
    (void)context;
    print_warning("cannot list %s: %s", id, failure_text());
}

static void print_list(const struct snapshot_info *infos, size_t count) {
    struct table table = {.layout = "<<<<>>>><"};
    table_row(&table, "ID", "CREATED", "KIND", "TAG", "DEVICE", "CHANGED", "STORED", "PID",
              "COMMAND");
    for (size_t i = 0; i < count; i++) {
        const struct snapshot_info *info = &infos[i];
        table_row(&table, info->id, local_time_text(info->created_ns).text,
                  describe_kind(info->kind), or_dash(info->tag), size_text(info->device_bytes).text,
                  size_text(info->changed_bytes).text, size_text(info->stored_bytes).text,
                  number_text(info->pid).text, info->command);
    }
    table_print(&table, stdout);
}

int command_list(const struct arguments *arguments) {
    char path[PATH_MAX];
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(arguments_store(arguments, path));
    TRY(store_open(path, STORE_READ, &store));
    TRY(store_list(store, warn_of_damage, NULL, &infos, &count));

    if (!output_is_json()) {
        print_list(infos, count);
        return 0;
    }
    json_t *documents = json_array();
    for (size_t i = 0; i < count; i++)
        json_add(documents, describe_snapshot_json(&infos[i]));
    print_json(documents);
    return 0;
}
