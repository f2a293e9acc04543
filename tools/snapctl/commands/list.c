/* `snapctl list`: lists the snapshots of a store or a remote. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/process/compatibility.h"
#include "tools/snapctl/remote/remote.h"
#include "tools/snapctl/snapshot/name_report.h"
#include "tools/snapctl/snapshot/output_format.h"

static void warn_of_damage(const char *id, void *context) {
    (void)context;
    print_warning("cannot list %s: %s", id, failure_text());
}

static int judge_dump(struct store *store, const struct snapshot_info *info) {
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    TRY(snapshot_open(store, info->id, &snapshot));
    return compatibility_check(snapshot, NULL, false);
}

struct entry {
    const struct snapshot_info *info;
    bool is_judged;
    char *why_not;
};

/* `store` is NULL for a remote, whose snapshots are judged without their packs. */
static struct entry judge(struct store *store, const struct snapshot_info *info,
                          const char *release) {
    if (info->kind != SNAPSHOT_PROCESS && (store || release))
        return (struct entry){.info = info};
    int result = release ? compatibility_check_release(info, release)
                 : store ? judge_dump(store, info)
                         : compatibility_check_description(info);
    return (struct entry){info, true, result < 0 ? must(strdup(failure_text())) : NULL};
}

static void print_list(const struct entry *entries, size_t count, const json_t *names,
                       bool is_remote) {
    struct table table = {.layout = "<<<<>>>><"};
    table_row(&table, "ID", "CREATED", "KIND", "TAG", "DEVICE", "CHANGED", "STORED",
              is_remote ? "SUITS" : "PID", "COMMAND");
    for (size_t i = 0; i < count; i++) {
        const struct snapshot_info *info = entries[i].info;
        const char *suits = entries[i].why_not ? "no" : entries[i].is_judged ? "yes" : "-";
        AUTO_FREE char *label = name_report_label(names, info);
        table_row(&table, info->id, local_time_text(info->created_ns).text,
                  describe_kind(info->kind), label, size_text(info->device_bytes).text,
                  size_text(info->changed_bytes).text, size_text(info->stored_bytes).text,
                  is_remote ? suits : number_text(info->pid).text, info->command);
    }
    table_print(&table, stdout);
    for (size_t i = 0, refused = 0; i < count; i++) {
        if (!entries[i].why_not)
            continue;
        if (!refused++)
            putchar('\n');
        print_line("%s cannot be restored: %s", entries[i].info->id, entries[i].why_not);
    }
}

static json_t *list_json(const struct entry *entries, size_t count, const json_t *names) {
    json_t *documents = json_array();
    for (const struct entry *entry = entries; entry < entries + count; entry++) {
        json_t *document = describe_snapshot_json(entry->info);
        name_report_add(names, entry->info->id, document);
        json_put(document, "restorable",
                 entry->is_judged ? json_boolean(!entry->why_not) : json_null());
        json_put(document, "why_not", json_text(entry->why_not));
        json_add(documents, document);
    }
    return documents;
}

static int list_remote(const struct arguments *arguments, struct snapshot_info **ret_infos,
                       size_t *ret_count, json_t **ret_names) {
    AUTO_REMOTE struct remote remote = REMOTE_CLOSED;
    TRY(arguments_remote(arguments, arguments->options[OPTION_REMOTE], &remote));
    TRY(remote_open(&remote, NULL, NULL));
    if (!remote.file_count)
        print_warning("nothing has been pushed to %s", remote.address.name);
    *ret_names = name_report_or_warn(remote.listed);
    return store_list(remote.listed, warn_of_damage, NULL, ret_infos, ret_count);
}

int command_list(const struct arguments *arguments) {
    char path[PATH_MAX];
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_FREE struct snapshot_info *infos = NULL;
    AUTO_JSON json_t *names = NULL;
    size_t count;
    if (arguments->options[OPTION_REMOTE]) {
        TRY(list_remote(arguments, &infos, &count, &names));
    } else {
        TRY(arguments_store(arguments, path));
        TRY(store_open(path, STORE_READ, &store));
        TRY(store_list(store, warn_of_damage, NULL, &infos, &count));
        names = name_report_or_warn(store);
    }

    gpus_prepare();
    AUTO_FREE struct entry *entries = allocate(count, sizeof *entries);
    for (size_t i = 0; i < count; i++)
        entries[i] = judge(store, &infos[i], arguments->options[OPTION_DRIVER]);
    if (output_is_json())
        print_json(list_json(entries, count, names));
    else
        print_list(entries, count, names, !store);
    for (size_t i = 0; i < count; i++)
        free(entries[i].why_not);
    return 0;
}
