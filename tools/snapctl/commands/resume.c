/* `snapctl resume`: gives a suspended job its GPU state back. */
#include "tools/snapctl/base/command_line.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/ranks.h"
#include "tools/snapctl/client/report.h"

int command_resume(const struct arguments *arguments) {
    AUTO_JOB struct job job = {0};
    TRY(arguments_job(arguments, arguments->operands[0], &job));
    TRY(job_add_ranks(&job));
    TRY(operation_run(&job, OPERATION_RESUME));
    report_operation(&job);
    print_next("suspend it again",
               (struct command_line){.words = {"suspend", arguments->operands[0]}});
    return 0;
}
