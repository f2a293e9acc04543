/* `snapctl snapshot`: saves a job's GPU state, and lets it run on. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/ranks.h"
#include "tools/snapctl/client/report.h"
#include "tools/snapctl/commands/next_command.h"

#define PATIENCE_MS 1000

/* Only the process knows its own store, which in a container is no path of ours. */
static void suggest_next(const struct arguments *arguments, const struct job *job) {
    AUTO_JOB struct job asked = job_new(PATIENCE_MS);
    const struct member *first = job->members;
    const char *store = job->request.store;
    if (!*store && process_shares(first->process.pid, "root") &&
        job_add(&asked, &first->process) == 0 && job_ask_status(&asked) == 0 && asked.count)
        store = asked.members->reply.status.store;
    if (*store)
        next_for_snapshot(arguments, store, &first->reply.report.info, "");
}

int command_snapshot(const struct arguments *arguments) {
    AUTO_JOB struct job job = {0};
    TRY(arguments_job(arguments, arguments->operands[0], &job));
    TRY(job_add_ranks(&job));
    TRY(operation_run(&job, OPERATION_SNAPSHOT));
    report_operation(&job);
    if (!output_is_json())
        suggest_next(arguments, &job);
    return 0;
}
