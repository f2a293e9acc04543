#include <strings.h>

#include "tools/snapctl/housekeeping/cull.h"
#include "tools/snapctl/housekeeping/pins.h"
#include "tools/snapctl/stored/stored.h"

#define PREFIX_DIGITS_MIN 4

/* The store finds an unreadable snapshot by its id, but has only the failure to give. */
static int find_entry(struct cull *cull, const char *name, struct ledger_entry **ret_entry) {
    struct snapshot_info info;
    int result = stored_resolve(cull->store, name, &info);
    if (result != -OUTCOME_DAMAGED && result != -OUTCOME_REFUSED)
        TRY(result);
    const char *prefix = result < 0 ? name : info.id;
    for (size_t i = 0; i < cull->ledger.count; i++) {
        *ret_entry = &cull->ledger.entries[i];
        if (strncasecmp((*ret_entry)->info.id, prefix, strlen(prefix)) == 0 &&
            (result == 0 || (*ret_entry)->is_unreadable))
            return 0;
    }
    return result < 0 ? result
                      : fail(OUTCOME_RETRY, "snapshot %s has only just been made", info.id);
}

static int choose_named(struct cull *cull, const char *name) {
    struct ledger_entry *entry;
    TRY(find_entry(cull, name, &entry));
    /* Or a tag such as 7, once its snapshots are gone, would stand for another's id. */
    if (strlen(name) < PREFIX_DIGITS_MIN && strcmp(name, entry->info.tag) != 0)
        return fail(OUTCOME_MISSING,
                    "no snapshot has the tag '%s'; to forget %s, give at least %d digits of its id",
                    name, entry->info.id, PREFIX_DIGITS_MIN);
    if (entry->is_pinned) {
        AUTO_JSON json_t *pins = pins_find(&cull->ledger);
        AUTO_FREE char *holders = pins_text(pins, entry->info.id);
        return fail(OUTCOME_REFUSED,
                    "snapshot %s is pinned by %s, which is suspended in it or reading it",
                    entry->info.id, holders);
    }
    ledger_set_dropped(&cull->ledger, entry, true);
    return 0;
}

static void report(const struct cull *cull) {
    uint64_t bytes = ledger_reclaimable(&cull->ledger);
    AUTO_JSON json_t *document = cull_report(cull);
    json_put(document, "reclaimable_bytes", json_count(bytes));
    if (output_is_json())
        print_json(TAKE(document));
    else if (!json_array_size(json_object_get(document, "forgotten")))
        print_line("There is nothing to forget");
    else if (cull->is_dry)
        print_line("With `snapctl prune`, that would free %s", size_text(bytes).text);
    else
        print_line("Run `snapctl prune` to free what no other snapshot needs");
}

int command_forget(const struct arguments *arguments) {
    bool has_policy = arguments->options[OPTION_KEEP_LAST] || arguments->options[OPTION_MAX_SIZE];
    if (!has_policy && !arguments->operands[0])
        return fail(OUTCOME_USAGE, "the ID is missing: snapctl forget ID...");
    if (has_policy && arguments->operands[0])
        return fail(OUTCOME_USAGE,
                    "--keep-last and --max-size cover the whole store, and take no ID");

    AUTO_CULL struct cull cull = {0};
    TRY(cull_open(&cull, arguments));
    for (size_t i = 0; i < REPEATS_MAX && arguments->operands[i]; i++)
        TRY(choose_named(&cull, arguments->operands[i]));
    TRY(cull_choose(&cull));
    int met_pin = cull_forget(&cull);
    TRY(met_pin);
    report(&cull);
    if (met_pin && !has_policy)
        return fail(OUTCOME_RETRY, "%s", failure_text());
    if (cull_check_readable(&cull.ledger) < 0)
        print_warning("%s", failure_text());
    return cull_check_size(&cull);
}
