/* `snapctl status`: describes the processes of a job. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/report.h"
#include "tools/snapctl/snapshot/output_format.h"

static const char *engine_text(const struct process_status *status) {
    if (status->possible >> FEATURE_REPLAY & 1)
        return "replay: a suspend frees the whole GPU";
    if (status->possible >> FEATURE_DRIVER & 1)
        return "driver: a suspend frees the whole GPU, through the driver's slower checkpoint";
    if (status->possible >> FEATURE_MEMORY & 1)
        return "memory: a suspend frees its memory, but not its context or what is in the way";
    return "none: it cannot be suspended";
}

static void print_status(const struct member *member) {
    const struct process_status *status = &member->reply.status;
    AUTO_FREE char *command = process_command(member->process.pid);
    AUTO_FREE char *objects = describe_objects(status->objects);
    AUTO_FREE char *idle = text_format("after %g s without use", (double)status->idle_ms / 1000);
    struct table table = {.layout = "<<"};
    table_row(&table, "Process", number_text((uint64_t)member->process.pid).text);
    table_row(&table, "Command", or_dash(command));
    table_row(&table, "State",
              status->wakes_on_use ? "suspended, until it is used" : status->state);
    if (status->idle_ms)
        table_row(&table, "Sleeps", idle);
    if (*status->pool)
        table_row(&table, "Pool", status->pool);
    table_row(&table, "Engine", engine_text(status));
    table_row(&table, "Snapshot",
              status->possible >> FEATURE_SNAPSHOT & 1 ? "possible" : "not possible");
    table_row(&table, "Dump",
              status->possible >> FEATURE_DUMP & 1 ? "possible, if CRIU can carry the rest"
                                                   : "not possible");
    table_add_lines(&table, "In the way", status->reasons);
    table_row(&table, "Device memory", size_text(status->device_bytes).text);
    table_row(&table, "Pinned memory", size_text(status->pinned_bytes).text);
    table_row(&table, "RAM tier", size_text(status->ram_bytes).text);
    table_add_lines(&table, "Objects", objects);
    table_row(&table, "Launches", number_text(status->launches).text);
    table_row(&table, "Replays", number_text(status->replays).text);
    table_row(&table, "Signal", or_dash(status->signal));
    table_row(&table, "Last snapshot", or_dash(status->snapshot));
    table_row(&table, "Store", or_dash(status->store));
    table_print(&table, stdout);
}

int command_status(const struct arguments *arguments) {
    AUTO_JOB struct job job = {0};
    TRY(arguments_job(arguments, arguments->operands[0], &job));
    TRY(job_step(&job, NULL, STEP_STATUS, job_left_ms(&job)));

    if (output_is_json()) {
        json_t *documents = json_array();
        for (struct member *member = job.members; member < job_end(&job); member++)
            json_add(documents, report_status_json(member));
        print_json(report_combine(documents));
        return 0;
    }
    for (struct member *member = job.members; member < job_end(&job); member++) {
        if (member != job.members)
            putchar('\n');
        print_status(member);
    }
    return 0;
}
