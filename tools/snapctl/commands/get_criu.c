/* `snapctl get-criu`: runs tools/get-criu, which is installed with snapctl. */
#include <errno.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/criu/probe.h"

int command_get_criu(const struct arguments *arguments) {
    /* The second is its place in a build tree. */
    static const char *const places[] = {"../share/gpusnap", "../packaging", NULL};
    const char *folder = arguments->operands[0];
    char script[PATH_MAX];
    TRY(find_installed("get-criu", places, script));

    const char *const words[] = {"/bin/bash", script, folder, NULL};
    pid_t pid;
    int status = -1;
    (void)signal(SIGCHLD, SIG_DFL); /* were it ignored, the exit status would be lost */
    TRY(spawn(&(struct spawn){*words, words, STDERR_FILENO, .inherits = true}, &pid));
    (void)TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    if (status != 0)
        return fail(OUTCOME_FAILED, "CRIU was not installed; the lines above say why");

    AUTO_FREE char *criu = text_format("%s/criu", folder ?: INSTALLED_CRIU_FOLDER);
    if (output_is_json())
        print_json(json_pack("{so}", "criu", json_text(criu)));
    else if (folder)
        print_line("CRIU is ready as %s. Name it with --criu or GPUSNAP_CRIU", criu);
    else
        print_line("CRIU is ready. Next: snapctl run COMMAND, and then sudo snapctl dump PID");
    return 0;
}
