/* `snapctl list`: lists the snapshots of a store or a remote. */
#include "tools/snapctl/agent/client.h"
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
    struct snapshot_info info;
    bool is_judged;
    char *why_not;
};

/* `store` is NULL for a remote, whose snapshots are judged without their packs. */
static struct entry judge(struct store *store, const struct snapshot_info *info,
                          const char *release) {
    if (info->kind != SNAPSHOT_PROCESS && (store || release))
        return (struct entry){.info = *info};
    int result = release ? compatibility_check_release(info, release)
                 : store ? judge_dump(store, info)
                         : compatibility_check_description(info);
    return (struct entry){*info, true, result < 0 ? must(strdup(failure_text())) : NULL};
}

static void print_list(const struct entry *entries, size_t count, const json_t *names,
                       bool is_remote) {
    struct table table = {.layout = "<<<<>>>><"};
    table_row(&table, "ID", "CREATED", "KIND", "TAG", "DEVICE", "CHANGED", "STORED",
              is_remote ? "SUITS" : "PID", "COMMAND");
    for (size_t i = 0; i < count; i++) {
        const struct snapshot_info *info = &entries[i].info;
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
        print_line("%s cannot be restored here now: %s", entries[i].info.id, entries[i].why_not);
    }
}

static json_t *list_json(const struct entry *entries, size_t count, const json_t *names) {
    json_t *documents = json_array();
    for (const struct entry *entry = entries; entry < entries + count; entry++) {
        json_t *document = describe_snapshot_json(&entry->info);
        name_report_add(names, entry->info.id, document);
        json_put(document, "restorable",
                 entry->is_judged ? json_boolean(!entry->why_not) : json_null());
        json_put(document, "why_not", json_text(entry->why_not));
        json_add(documents, document);
    }
    return documents;
}

struct rows {
    struct entry *entries;
    size_t count;
    json_t *names;
};

static void rows_free(struct rows *rows) {
    for (size_t i = 0; i < rows->count; i++)
        free(rows->entries[i].why_not);
    free(rows->entries);
    json_decref(rows->names);
}

/* Takes over the names. */
static void add_rows(const struct arguments *arguments, struct store *store,
                     const struct snapshot_info *infos, size_t count, json_t *names,
                     struct rows *rows) {
    AUTO_JSON json_t *owned = names;
    (void)json_array_extend(rows->names, owned);
    gpus_prepare();
    rows->entries =
        must(reallocarray(rows->entries, rows->count + count + 1, sizeof *rows->entries));
    for (size_t i = 0; i < count; i++)
        rows->entries[rows->count++] = judge(store, &infos[i], arguments->options[OPTION_DRIVER]);
}

static int list_remote(const struct arguments *arguments, struct rows *rows) {
    AUTO_REMOTE struct remote remote = REMOTE_CLOSED;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(arguments_remote(arguments, arguments->options[OPTION_REMOTE], &remote));
    TRY(remote_open(&remote, NULL, NULL));
    if (!remote.file_count)
        print_warning("nothing has been pushed to %s", remote.address.name);
    AUTO_JSON json_t *names = name_report_or_warn(remote.listed);
    TRY(store_list(remote.listed, warn_of_damage, NULL, &infos, &count));
    remote_hang_up(&remote);
    add_rows(arguments, NULL, infos, count, TAKE(names), rows);
    return 0;
}

static int list_store(const struct arguments *arguments, const char *path, struct rows *rows) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(store_open(path, STORE_READ, &store));
    TRY(store_list(store, warn_of_damage, NULL, &infos, &count));
    add_rows(arguments, store, infos, count, name_report_or_warn(store), rows);
    return 0;
}

/* A user's dumps are with the agent. */
static int list_stores(const struct arguments *arguments, const char *own, struct rows *rows) {
    char path[PATH_MAX];
    int result = list_store(arguments, own, rows);
    if (arguments_value(arguments, OPTION_STORE) || !agent_is_set_up())
        return result;
    if (result < 0) /* as for a user with no home */
        print_warning("going on without your own store: %s", failure_text());
    if (agent_open_store(AGENT_BRIEF_MS, path) < 0)
        print_warning("going on without your dumps: %s", failure_text());
    else
        TRY(list_store(arguments, path, rows));
    if (rows->count)
        qsort(rows->entries, rows->count, sizeof *rows->entries, snapshot_compare_age);
    return 0;
}

static void explain_empty(const char *path) {
    AUTO_FREE char *elsewhere = stored_suggest_other_store(path);
    print_line("There are no snapshots in %s; %s", path,
               elsewhere ?: "`snapctl dump PID` or `snapctl snapshot PID` makes one");
}

int command_list(const struct arguments *arguments) {
    CLEANUP(rows_free) struct rows rows = {.names = json_array()};
    bool is_remote = arguments->options[OPTION_REMOTE];
    char path[PATH_MAX];
    if (!is_remote)
        TRY(arguments_store(arguments, path));
    TRY(is_remote ? list_remote(arguments, &rows) : list_stores(arguments, path, &rows));
    if (output_is_json())
        print_json(list_json(rows.entries, rows.count, rows.names));
    else if (rows.count || is_remote)
        print_list(rows.entries, rows.count, rows.names, is_remote);
    else
        explain_empty(path);
    return 0;
}
