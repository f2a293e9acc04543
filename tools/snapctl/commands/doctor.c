#include "tools/snapctl/cli/arguments.h"
#include "tools/snapctl/host/checkup.h"
#include "tools/snapctl/print/output.h"
#include "tools/snapctl/print/table.h"

static const char *const verdict_names[] = {"ok", "warn", "fail"};

static void check_snapshot(struct checkup *checkup, const struct stored *stored) {
    if (stored_check_replayable(stored) < 0)
        checkup_note(checkup, "snapshot", VERDICT_FAIL,
                     "it can still be inspected, and restored --into the process that it is of",
                     "%s", failure_text());
    else
        checkup_note(checkup, "snapshot", VERDICT_OK, NULL,
                     "%s has all its packs, and a log that can be replayed", stored->info->id);
}

static void print_findings(const struct checkup *checkup) {
    struct table table = {.layout = "<<<"};
    for (size_t i = 0; i < checkup->count; i++) {
        const struct finding *finding = &checkup->findings[i];
        table_row(&table, verdict_names[finding->verdict], finding->check, finding->detail);
        if (finding->remedy) {
            AUTO_FREE char *remedy = text_format("-> %s", finding->remedy);
            table_row(&table, NULL, NULL, remedy);
        }
    }
    table_print(&table, stdout);
}

static json_t *findings_json(const struct checkup *checkup) {
    json_t *documents = json_array();
    for (size_t i = 0; i < checkup->count; i++) {
        const struct finding *finding = &checkup->findings[i];
        json_add(documents,
                 json_pack("{sssssoso}", "check", finding->check, "verdict",
                           verdict_names[finding->verdict], "detail", json_text(finding->detail),
                           "remedy", json_text(finding->remedy)));
    }
    return documents;
}

int command_doctor(const struct arguments *arguments) {
    const char *name = arguments->operands[0];
    char store[PATH_MAX];
    AUTO_STORED struct stored stored = {0};
    TRY(arguments_store(arguments, store));
    if (name)
        TRY(stored_open(store, name, &stored));

    CLEANUP(checkup_free) struct checkup checkup = {0};
    check_library(&checkup);
    check_store(&checkup, store);
    check_huge_pages(&checkup);
    check_gpus(&checkup, name ? &stored : NULL);
    if (name)
        check_snapshot(&checkup, &stored);

    const struct finding *fault = NULL;
    for (size_t i = 0; i < checkup.count && !fault; i++)
        if (checkup.findings[i].verdict == VERDICT_FAIL)
            fault = &checkup.findings[i];
    if (output_is_json())
        print_json(json_pack("{sbso}", "ok", !fault, "checks", findings_json(&checkup)));
    else
        print_findings(&checkup);

    if (fault && name)
        return fail(OUTCOME_REFUSED, "this host cannot restore %s: %s", stored.info->id,
                    fault->detail);
    return fault ? fail(OUTCOME_FAILED, "this host is not ready: %s", fault->detail) : 0;
}
