/* `snapctl forget`: deletes snapshots. */
#include <strings.h>

#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/command_line.h"
#include "tools/snapctl/commands/prune_selection.h"
#include "tools/snapctl/snapshot/open.h"
#include "tools/snapctl/snapshot/pin_holders.h"

/* The store finds an unreadable snapshot by its id, but has only the failure to give. */
static int find_entry(struct prune *prune, const char *name, struct usage_entry **ret_entry) {
    struct snapshot_info info;
    int result = stored_resolve(prune->store, name, &info);
    if (result != -OUTCOME_DAMAGED && result != -OUTCOME_REFUSED)
        TRY(result);
    const char *prefix = result < 0 ? name : info.id;
    for (size_t i = 0; i < prune->usage.count; i++) {
        *ret_entry = &prune->usage.entries[i];
        if (strncasecmp((*ret_entry)->info.id, prefix, strlen(prefix)) == 0 &&
            (result == 0 || (*ret_entry)->is_unreadable))
            return 0;
    }
    return result < 0 ? result
                      : fail(OUTCOME_RETRY, "snapshot %s has only just been made", info.id);
}

/* A tag or "latest" may stand for a snapshot that cannot be read, and so find the last good one. */
static int check_unambiguous(const struct usage *usage, const char *name, const char *id) {
    if (strncasecmp(id, name, strlen(name)) == 0)
        return 0;
    for (size_t i = 0; i < usage->count; i++)
        if (usage->entries[i].is_unreadable)
            return fail(usage->entries[i].is_newer ? OUTCOME_REFUSED : OUTCOME_DAMAGED,
                        "'%s' may be %s or the unreadable snapshot %s; give the id to forget", name,
                        id, usage->entries[i].info.id);
    return 0;
}

static int check_unnamed(const struct store *store, const char *id) {
    AUTO_NAMES struct names names = {0};
    TRY(names_read(store, &names));
    for (size_t i = 0; i < names.count; i++)
        if (strcmp(names.items[i].id, id) == 0)
            return fail(OUTCOME_REFUSED,
                        "snapshot %s was named '%s'; first move that name, or remove it with "
                        "`snapctl tag --remove`",
                        id, names.items[i].text);
    return 0;
}

static int choose_named(struct prune *prune, const char *name) {
    struct usage_entry *entry;
    TRY(find_entry(prune, name, &entry));
    TRY(check_unambiguous(&prune->usage, name, entry->info.id));
    if (entry->naming == NAMING_CURRENT)
        TRY(check_unnamed(prune->store, entry->info.id));
    if (entry->is_pinned) {
        AUTO_JSON json_t *pins = pins_find(&prune->usage);
        AUTO_FREE char *holders = pins_text(pins, entry->info.id);
        return fail(OUTCOME_REFUSED,
                    "snapshot %s is pinned by %s, which is suspended in it or reading it; resume "
                    "or end that first",
                    entry->info.id, holders);
    }
    usage_set_dropped(&prune->usage, entry, true);
    return 0;
}

static void report(const struct prune *prune) {
    uint64_t bytes = usage_reclaimable(&prune->usage);
    AUTO_JSON json_t *document = prune_report(prune);
    json_put(document, "reclaimable_bytes", json_count(bytes));
    if (output_is_json())
        print_json(TAKE(document));
    else if (!json_array_size(json_object_get(document, "forgotten")))
        print_line("There is nothing to forget");
    else if (prune->is_dry)
        print_line("With `snapctl prune`, that would free %s", size_text(bytes).text);
    else if (!agent_has_store(prune->path)) /* which has freed it */
        print_next("free the space", (struct command_line){{"prune"}, .store = prune->path});
}

int command_forget(const struct arguments *arguments) {
    bool has_policy = arguments->options[OPTION_KEEP_LAST] || arguments->options[OPTION_MAX_SIZE];
    if (!has_policy && !arguments->operands[0])
        return fail(OUTCOME_USAGE, "the ID is missing: snapctl forget ID...");
    if (has_policy && arguments->operands[0])
        return fail(OUTCOME_USAGE,
                    "--keep-last and --max-size cover the whole store, and take no ID");

    AUTO_PRUNE struct prune prune = {0};
    TRY(prune_open(&prune, arguments));
    for (size_t i = 0; i < REPEATS_MAX && arguments->operands[i]; i++)
        TRY(choose_named(&prune, arguments->operands[i]));
    TRY(prune_choose(&prune));
    int met_pin = prune_forget(&prune, has_policy ? NAMING_FORMER : NAMING_CURRENT);
    TRY(met_pin);
    report(&prune);
    if (met_pin && !has_policy)
        return fail(OUTCOME_RETRY, "%s", failure_text());
    prune_warn_of_unreadable(&prune.usage);
    return prune_check_size(&prune);
}
