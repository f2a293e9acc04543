/* `snapctl snapshot`: saves a job's GPU state, and lets it run on. */
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/ranks.h"
#include "tools/snapctl/client/report.h"

int command_snapshot(const struct arguments *arguments) {
    AUTO_JOB struct job job = {0};
    TRY(arguments_job(arguments, arguments->operands[0], &job));
    TRY(job_add_ranks(&job));
    TRY(operation_run(&job, OPERATION_SNAPSHOT));
    report_operation(&job);
    return 0;
}
