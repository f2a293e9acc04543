/* `snapctl doctor`: checks this host, and whether a snapshot suits it. */
#include "common/settings/parse_values.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/doctor/checks.h"
#include "tools/snapctl/gpu/cufile.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/gpu/io_path.h"
#include "tools/snapctl/process/compatibility.h"
#include "tools/snapctl/snapshot/metadata.h"

static const char *const verdict_names[] = {"ok", "warn", "fail"};

static void check_snapshot(struct doctor *doctor, const struct stored *stored) {
    if (stored_check_replayable(stored) < 0)
        doctor_note(doctor, "snapshot", VERDICT_FAIL,
                    "it can still be inspected, and restored --into the process that it is of",
                    "%s", failure_text());
    else
        doctor_note(doctor, "snapshot", VERDICT_OK, NULL,
                    "%s has all its packs, and a log that can be replayed", stored->info->id);
}

static void check_criu(struct doctor *doctor, enum verdict fault) {
    char store[PATH_MAX];
    if (!agent_is_set_up())
        doctor_check_criu(doctor, fault);
    else if (agent_open_store(AGENT_BRIEF_MS, store) == 0)
        doctor_note(doctor, "criu", VERDICT_OK, NULL,
                    "the agent runs it, and keeps your dumps in %s", store);
    else
        doctor_note(doctor, "criu", fault,
                    "if the agent is not running, start it with " START_AGENT, "%s",
                    failure_text());
}

static void check_dump(struct doctor *doctor, const struct stored *stored, const char *device) {
    const struct snapshot_info *info = stored->info;
    if (compatibility_check(stored->snapshot, device, true) < 0)
        doctor_note(doctor, "fit", VERDICT_FAIL,
                    "mend that, or start the program cold and dump it again", "%s", failure_text());
    else
        doctor_note(doctor, "fit", VERDICT_OK, NULL,
                    "the driver, GPU, CPU and files suit %s, which needs %s of free GPU memory",
                    info->id, size_text(info->needed_bytes).text);
}

static void print_findings(const struct doctor *doctor) {
    struct table table = {.layout = "<<<"};
    for (size_t i = 0; i < doctor->count; i++) {
        const struct finding *finding = &doctor->findings[i];
        table_row(&table, verdict_names[finding->verdict], finding->check, finding->detail);
        if (finding->remedy) {
            AUTO_FREE char *remedy = text_format("-> %s", finding->remedy);
            table_row(&table, NULL, NULL, remedy);
        }
    }
    table_print(&table, stdout);
}

static json_t *findings_json(const struct doctor *doctor) {
    json_t *documents = json_array();
    for (size_t i = 0; i < doctor->count; i++) {
        const struct finding *finding = &doctor->findings[i];
        json_add(documents,
                 json_pack("{sssssoso}", "check", finding->check, "verdict",
                           verdict_names[finding->verdict], "detail", json_text(finding->detail),
                           "remedy", json_text(finding->remedy)));
    }
    return documents;
}

/* A tag means the dump that `serve` and `run --restore` would take, if it has one. */
static int open_named(const char *store, const char *name, struct stored *stored) {
    struct snapshot_info dump;
    bool has_dump = strcmp(name, "latest") != 0 && metadata_find_named(store, name, &dump) == 0;
    return stored_open(store, has_dump ? dump.id : name, stored);
}

int command_doctor(const struct arguments *arguments) {
    const char *name = arguments->operands[0];
    char store[PATH_MAX];
    AUTO_STORED struct stored stored = {0};
    enum reading reading;
    TRY(arguments_store(arguments, store));
    TRY(io_path_find_reading(NULL, &reading));
    if (name)
        TRY(open_named(store, name, &stored));
    if (agent_has_store(store)) /* the one that this user writes is the one to check */
        TRY(default_store(store));

    CLEANUP(doctor_free) struct doctor doctor = {0};
    doctor_check_library(&doctor);
    doctor_check_store(&doctor, store);
    doctor_check_huge_pages(&doctor);
    TRY(launch_choose_criu(arguments));
    bool is_dump = name && stored.info->kind == SNAPSHOT_PROCESS;
    check_criu(&doctor, is_dump ? VERDICT_FAIL : VERDICT_WARN);
    doctor_check_rclone(&doctor);
    if (is_dump)
        gpus_prepare();
    cufile_prepare();
    doctor_check_gpus(&doctor, name && !is_dump ? &stored : NULL);
    doctor_check_io_paths(&doctor, store, reading);
    if (is_dump)
        check_dump(&doctor, &stored, arguments_value(arguments, OPTION_DEVICE));
    else if (name)
        check_snapshot(&doctor, &stored);

    const struct finding *fault = NULL;
    for (size_t i = 0; i < doctor.count && (!fault || is_dump); i++) /* a dump's own comes last */
        if (doctor.findings[i].verdict == VERDICT_FAIL)
            fault = &doctor.findings[i];
    if (output_is_json())
        print_json(json_pack("{sbso}", "ok", !fault, "checks", findings_json(&doctor)));
    else
        print_findings(&doctor);

    if (fault && name)
        return fail(OUTCOME_REFUSED, "this host cannot restore %s: %s", stored.info->id,
                    fault->detail);
    return fault ? fail(OUTCOME_FAILED, "this host is not ready: %s", fault->detail) : 0;
}
