#include "tools/snapctl/snapshot/name_report.h"

#include "common/store/open.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"

static json_t *describe(const struct store *store, const struct name *name,
                        const struct snapshot_info *meant) {
    if (!*name->id)
        failure_set("%s/" NAMES_FOLDER "/%s is unreadable, so no older snapshot is pruned; set or "
                    "remove its name with `snapctl tag`, or delete it",
                    store->path, file_name(name->number, NAME_SUFFIX).text);
    else if (!meant)
        (void)name_fail_lost(store, name);
    return json_pack("{sososososo}", "name", json_text(name->text), "id",
                     json_text(meant ? meant->id : NULL), "named", json_text(name->id), "previous",
                     json_text(name->previous), "error", json_text(meant ? NULL : failure_text()));
}

int name_report_read(struct store *store, json_t **ret_report) {
    AUTO_NAMES struct names names = {0};
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count = 0;
    TRY(names_read(store, &names));
    if (names.count)
        TRY(store_list(store, NULL, NULL, &infos, &count));
    *ret_report = must(json_array());
    for (size_t i = 0; i < names.count; i++)
        json_add(*ret_report,
                 describe(store, &names.items[i], name_choose(&names.items[i], infos, count)));
    return 0;
}

json_t *name_report_or_warn(struct store *store) {
    json_t *report = NULL;
    if (name_report_read(store, &report) < 0)
        print_warning("%s", failure_text());
    for (size_t i = 0; i < json_array_size(report); i++) {
        const char *error = json_string_value(json_object_get(json_array_get(report, i), "error"));
        if (error)
            print_warning("%s", error);
    }
    return report;
}

static enum naming naming_in(const json_t *entry, const char *id) {
    static const char *const keys[] = {"id", "named", "previous"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (strcmp(json_string_value(json_object_get(entry, keys[i])) ?: "", id) == 0)
            return i ? NAMING_FORMER : NAMING_CURRENT;
    return NAMING_NONE;
}

static json_t *names_with(const json_t *report, const char *id, enum naming naming) {
    json_t *names = must(json_array());
    for (size_t i = 0; i < json_array_size(report); i++)
        if (naming_in(json_array_get(report, i), id) == naming)
            json_add(names, json_incref(json_object_get(json_array_get(report, i), "name")));
    return names;
}

void name_report_add(const json_t *report, const char *id, json_t *document) {
    json_put(document, "names", names_with(report, id, NAMING_CURRENT));
    json_put(document, "former_names", names_with(report, id, NAMING_FORMER));
}

char *name_report_label(const json_t *report, const struct snapshot_info *info) {
    AUTO_FREE char *names = NULL;
    for (size_t i = 0; i < json_array_size(report); i++) {
        const json_t *entry = json_array_get(report, i);
        enum naming naming = naming_in(entry, info->id);
        if (naming == NAMING_NONE)
            continue;
        AUTO_FREE char *before = TAKE(names);
        names = text_format("%s%s%s%s", before ?: "", before ? ", " : "",
                            naming == NAMING_FORMER ? "was " : "",
                            json_string_value(json_object_get(entry, "name")));
    }
    return names ? text_format("%s [%s]", or_dash(info->tag), names)
                 : must(strdup(or_dash(info->tag)));
}
