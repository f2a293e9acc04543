#include <stdio.h>
#include <strings.h>

#include "tools/snapctl/live/operation.h"
#include "tools/snapctl/live/report.h"

static int parse_engine(const char *text, const char **ret_engine) {
    if (!text || strcasecmp(text, "auto") == 0)
        *ret_engine = "auto";
    else if (strcasecmp(text, "replay") == 0)
        *ret_engine = "replay";
    else if (strcasecmp(text, "driver") == 0 || strcasecmp(text, "memory") == 0)
        return fail(OUTCOME_REFUSED,
                    "the %s engine is not available in this version; use auto or replay", text);
    else
        return fail(OUTCOME_USAGE, "--engine: '%s' is not an engine; try auto or replay", text);
    return 0;
}

int command_suspend(const struct arguments *arguments) {
    const char *engine;
    TRY(parse_engine(arguments_value(arguments, OPTION_ENGINE), &engine));

    AUTO_JOB struct job job = {0};
    TRY(operation_open(arguments, arguments->operands[0], &job));
    (void)snprintf(job.request.engine, sizeof job.request.engine, "%s", engine);
    job.request.verify = arguments->options[OPTION_VERIFY] != NULL;
    TRY(operation_run(&job, OPERATION_SUSPEND));
    report_operation(&job);
    return 0;
}
