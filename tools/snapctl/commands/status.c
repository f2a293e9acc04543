/* `snapctl status`: describes the processes of a job. */
#include "tools/snapctl/commands/status.h"

#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/reach.h"
#include "tools/snapctl/client/report.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/process/dump_ability.h"
#include "tools/snapctl/process/job_root.h"
#include "tools/snapctl/process/start_record.h"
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

/* Starting criu once will do for all processes. */
static const char *own_obstacle(void) {
    static char text[FAILURE_TEXT_MAX];
    static bool has_probed;
    if (!has_probed) {
        int opened = agent_open_store(0, (char[PATH_MAX]){0});
        if ((opened == NO_AGENT ? criu_probe((char[32]){0}) : opened) < 0)
            COPY_TEXT(text, failure_text());
    }
    has_probed = true;
    return *text ? text : NULL;
}

/* The library knows only of its GPU state. A job dumps itself, with its own privilege and CRIU, and
 * any other program is dumped with ours. Returns what is in the way of that, or NULL. */
static char *rule_out_dump(struct member *member) {
    const struct process *process = &member->process;
    AUTO_JSON json_t *record = start_record_of(job_root_find(process->pid));
    const json_t *job = json_object_get(record, "job");
    const char *obstacle =
        job ? json_string_value(json_object_get(job, "obstacle")) : own_obstacle();
    bool has_agent = job ? !obstacle : agent_is_set_up();
    if (process->uid != 0 && !has_agent && (job || process_dumps_on_signal(process->pid)))
        obstacle = "it is to dump on a signal, and without an agent only root's programs can dump "
                   "themselves";
    if (!obstacle)
        return NULL;
    member->reply.status.possible &= ~(1U << FEATURE_DUMP);
    return must(strdup(obstacle));
}

json_t *status_json(struct member *member) {
    AUTO_FREE char *obstacle = rule_out_dump(member);
    json_t *document = report_status_json(member);
    json_put(document, "why_no_dump", json_text(obstacle));
    return document;
}

static void print_status(struct member *member) {
    AUTO_FREE char *dump_obstacle = rule_out_dump(member);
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
    if (dump_obstacle)
        table_row(&table, "", dump_obstacle);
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

static int ask(const struct arguments *arguments, struct job *job) {
    pid_t pid;
    TRY(parse_pid(arguments->operands[0], &pid));
    int result = arguments_job(arguments, arguments->operands[0], job);
    if (result == 0)
        result = job_ask_status(job);
    if (result == -OUTCOME_MISSING && reach_sees_gpusnap(pid))
        return fail(OUTCOME_RETRY,
                    "process %d is running, but has no GPU state yet; try again once it has loaded",
                    pid);
    return result;
}

int command_status(const struct arguments *arguments) {
    AUTO_JOB struct job job = {0};
    TRY(ask(arguments, &job));

    if (output_is_json()) {
        json_t *documents = json_array();
        for (struct member *member = job.members; member < job_end(&job); member++)
            json_add(documents, status_json(member));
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
