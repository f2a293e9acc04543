/* `snapctl tag`: sets, moves, removes and lists names. */
#include "common/settings/parse_values.h"
#include "common/store/manifest.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/name_report.h"
#include "tools/snapctl/snapshot/open.h"

static int list_names(struct store *store) {
    AUTO_JSON json_t *report = NULL;
    TRY(name_report_read(store, &report));
    if (output_is_json()) {
        print_json(TAKE(report));
        return 0;
    }
    if (!json_array_size(report)) {
        print_line("There are no names in %s; `snapctl tag ID NAME` sets one", store->path);
        return 0;
    }
    struct table table = {.layout = "<<<<"};
    table_row(&table, "NAME", "ID", "PREVIOUS", "NOTE");
    for (size_t i = 0; i < json_array_size(report); i++) {
        const json_t *entry = json_array_get(report, i);
        const char *id = json_string_value(json_object_get(entry, "id"));
        const char *named = json_string_value(json_object_get(entry, "named"));
        AUTO_FREE char *note =
            id && strcmp(id, named) != 0
                ? text_format("was %s until a newer snapshot got this tag", named)
                : NULL;
        table_row(&table, or_dash(json_string_value(json_object_get(entry, "name"))), or_dash(id),
                  or_dash(json_string_value(json_object_get(entry, "previous"))),
                  note ?: json_string_value(json_object_get(entry, "error")));
    }
    table_print(&table, stdout);
    return 0;
}

static int remove_and_report(struct store *store, const char *text) {
    struct name name;
    struct snapshot_info meant;
    TRY(parse_tag(text, name.text));
    TRY(remove_name(store, name.text));
    bool is_tag = store_find(store, name.text, &meant) == 0 && strcmp(meant.tag, name.text) == 0;
    if (output_is_json())
        print_json(json_pack("{soso}", "name", json_text(name.text), "id",
                             json_text(is_tag ? meant.id : NULL)));
    else if (is_tag)
        print_line("Removed the name '%s'; as a tag, it now means %s", name.text, meant.id);
    else
        print_line("Removed the name '%s'", name.text);
    return 0;
}

static int set_and_report(struct store *store, const char *id, const char *text) {
    struct name name = {0};
    struct snapshot_info info, dump;
    TRY(parse_tag(text, name.text));
    if (manifest_is_listed(store, name.text))
        return fail(OUTCOME_USAGE, "'%s' is a snapshot's id; the ID comes before NAME", name.text);
    TRY(stored_resolve(store, id, &info));
    /* A copy that has slept has left such a snapshot under its dump's tag. */
    if (info.for_suspend && strcmp(info.tag, id) == 0 &&
        metadata_find_newest(store, id, &dump) == 0)
        info = dump;
    COPY_TEXT(name.id, info.id);
    TRY(set_name(store, &name));
    if (output_is_json())
        print_json(json_pack("{sososo}", "name", json_text(name.text), "id", json_text(name.id),
                             "previous", json_text(name.previous)));
    else
        print_line("'%s' names snapshot %s%s%s", name.text, name.id,
                   *name.previous ? "; before, it meant " : "", name.previous);
    return 0;
}

int command_tag(const struct arguments *arguments) {
    const char *const *operands = arguments->operands;
    const char *removed = arguments->options[OPTION_REMOVE];
    if (removed && operands[0])
        return fail(OUTCOME_USAGE, "--remove takes only the name: snapctl tag --remove NAME");
    if (operands[0] && !operands[1])
        return fail(OUTCOME_USAGE, "the NAME is missing: snapctl tag ID NAME");
    char path[PATH_MAX];
    CLEANUP(store_close_pointed) struct store *store = NULL;
    TRY(arguments_store(arguments, path));
    TRY(store_open(path, STORE_READ, &store));
    if (removed)
        return remove_and_report(store, removed);
    return operands[0] ? set_and_report(store, operands[0], operands[1]) : list_names(store);
}
