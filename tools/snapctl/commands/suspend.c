/* `snapctl suspend`: saves a job's GPU state, and frees its GPUs. */
#include "tools/snapctl/base/command_line.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/ranks.h"
#include "tools/snapctl/client/report.h"

int command_suspend(const struct arguments *arguments) {
    AUTO_JOB struct job job = {0};
    TRY(arguments_job(arguments, arguments->operands[0], &job));
    TRY(job_add_ranks(&job));
    job.request.verify = arguments->options[OPTION_VERIFY] != NULL;
    job.request.saving.wakes_on_use = arguments->options[OPTION_WAKE_ON_USE] != NULL;
    TRY(operation_run(&job, OPERATION_SUSPEND));
    report_operation(&job);
    print_next("resume it", (struct command_line){.words = {"resume", arguments->operands[0]}});
    return 0;
}
