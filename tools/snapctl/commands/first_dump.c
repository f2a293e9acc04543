#include "tools/snapctl/commands/first_dump.h"

#include <inttypes.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/process/foreground.h"
#include "tools/snapctl/process/wait_until_ready.h"

#define START_TIMEOUTS 60 /* a cold start may take so many times --timeout */

static int dump(const struct arguments *arguments, pid_t program) {
    uint64_t timeout_ms;
    TRY(arguments_timeout(arguments, &timeout_ms));
    TRY(launch_choose_criu(arguments));
    const char *url = arguments->options[OPTION_WHEN_READY];
    TRY(ready_await(url, program, MIN(timeout_ms, UINT32_MAX) * START_TIMEOUTS));
    struct short_text timeout = short_text("%" PRIu64 "ms", timeout_ms);
    return spawn_snapctl((const char *[]){"snapctl", "dump", number_text((uint64_t)program).text,
                                          "--leave-running", "--when-ready", url, "--timeout",
                                          timeout.text, NULL});
}

void first_dump_start(const struct arguments *arguments, pid_t program) {
    pid_t pid = spawn_fork();
    if (pid < 0)
        print_warning("it will not be dumped: %s", strerror(-pid));
    if (pid)
        return;
    foreground_hold_signals(false);
    progress_hide();
    int result = dump(arguments, program);
    if (result == 0)
        (void)dprintf(STDERR_FILENO,
                      "Dumped process %d, which runs on; the same command now restores it\n",
                      program);
    else if (result != -OUTCOME_MISSING)
        print_warning("it runs on without a dump: %s", failure_text());
    _exit(0);
}
