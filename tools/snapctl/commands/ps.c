/* `snapctl ps`: lists the processes that run under the library. */
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/commands/status.h"

/* One process that is stopped must not hold up the list of the others for long. */
#define PATIENCE_MS 1000

static void add_row(struct table *table, const struct member *member) {
    const struct process_status *status = &member->reply.status;
    bool known = member->reply.outcome == OUTCOME_DONE;
    AUTO_FREE char *command = process_command(member->process.pid);
    struct size_text device = size_text(status->device_bytes);
    struct size_text pinned = size_text(status->pinned_bytes);
    table_row(table, number_text((uint64_t)member->process.pid).text, status->state,
              or_dash(status->engine), known ? device.text : "-", known ? pinned.text : "-",
              or_dash(status->snapshot), command);
}

int command_ps(const struct arguments *arguments) {
    (void)arguments;
    AUTO_JOB struct job job = job_new(PATIENCE_MS);
    TRY(job_ask_everyone(&job));

    AUTO_JSON json_t *documents = json_array();
    struct table table = {.layout = "><<>><<"};
    if (!output_is_json() && !job.count)
        print_line("No process%s uses the GPU under gpusnap; start one with `snapctl run COMMAND`",
                   geteuid() ? " of yours" : "");
    else if (!output_is_json())
        table_row(&table, "PID", "STATE", "ENGINE", "DEVICE", "PINNED", "SNAPSHOT", "COMMAND");
    for (struct member *member = job.members; member < job_end(&job); member++) {
        if (output_is_json())
            json_add(documents, status_json(member));
        else
            add_row(&table, member);
    }
    if (output_is_json())
        print_json(TAKE(documents));
    else if (job.count)
        table_print(&table, stdout);
    return 0;
}
