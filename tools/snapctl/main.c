#include <fcntl.h>
#include <unistd.h>

#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/criu/launcher.h"
#include "tools/snapctl/gpu/verify_by_replay.h"
#include "tools/snapctl/process/helper.h"
#include "tools/snapctl/process/namespace_init.h"

/* A closed standard descriptor would be reused for a socket or a pack, and be sent our output. */
static void occupy_standard_descriptors(void) {
    int fd;
    do
        fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
    while (fd >= 0 && fd <= STDERR_FILENO);
    close_pointed(&fd);
}

/* Ubuntu's snapd has a snapctl too, which ours hides from the snaps that call it. The two share no
 * command. Returns unless the caller is a snap. */
static void pass_to_snapd(char **argv) {
    if (!getenv("SNAP_COOKIE"))
        return;
    execv("/usr/lib/snapd/snapctl", argv);
    execv("/usr/libexec/snapd/snapctl", argv);
}

static int dispatch(const struct arguments *arguments) {
    if (!arguments->program) /* which would inherit it */
        descriptors_raise_limit();
    if (arguments->options[OPTION_HELP])
        help_print(arguments->command);
    else if (!arguments->options[OPTION_VERSION])
        TRY(arguments->command->run(arguments));
    else if (output_is_json())
        print_json(json_pack("{ss}", "version", GPUSNAP_VERSION));
    else
        print_line("snapctl %s", GPUSNAP_VERSION);
    return output_flush();
}

/* The library and the lower layers wait in many places, and do not know what set their deadline. */
static void print_failure(const struct arguments *arguments, int result) {
    const char *wait = strstr(failure_text(), "timed out");
    if (result == -OUTCOME_RETRY && wait && !strchr(wait, ';') && !strstr(wait, "--timeout") &&
        command_takes(arguments->command, OPTION_TIMEOUT))
        failure_set("%s; --timeout waits longer", failure_text());
    print_error(failure_text());
}

int main(int argc, char **argv) {
    occupy_standard_descriptors();
    output_start(false); /* before any helper, whose JSON must not lose values for want of memory */
    if (argc == 1 && strcmp(argv[0], VERIFY_BY_REPLAY_NAME) == 0)
        return verify_by_replay_main();
    if (argc > 1 && strcmp(argv[0], HELPER_NAME) == 0)
        return helper_main(argc, argv, dump_program);
    if (argc > 1 && strcmp(argv[0], LAUNCHER_NAME) == 0)
        return launcher_main(argv);
    if (argc > 1 && strcmp(argv[0], INIT_NAME) == 0)
        return init_main(argc, argv);

    struct arguments arguments;
    int parsed = arguments_parse(argc, argv, &arguments);
    if (parsed < 0 && !arguments.command)
        pass_to_snapd(argv);
    output_start(arguments.options[OPTION_JSON] != NULL);
    output_set_verbose(arguments.options[OPTION_VERBOSE] != NULL);
    int result = parsed < 0 ? parsed : dispatch(&arguments);
    progress_stop();
    if (result < 0)
        print_failure(&arguments, result);
    if (parsed == -OUTCOME_USAGE && !output_is_json())
        (void)fprintf(stderr, "Try 'snapctl help%s%s'.\n", arguments.command ? " " : "",
                      arguments.command ? arguments.command->name : "");
    return -result;
}
