#include "tools/snapctl/commands/exec_preloaded.h"

#include <errno.h>
#include <unistd.h>

int launch_choose_criu(const struct arguments *arguments) {
    const char *criu = arguments_value(arguments, OPTION_CRIU);
    return criu ? preload_set_variable(option_specs[OPTION_CRIU].variable, criu) : 0;
}

static int export_settings(const struct arguments *arguments) {
    for (enum option_id option = 0; option < OPTION_COUNT; option++)
        if (option_specs[option].variable && arguments->options[option])
            TRY(preload_set_variable(option_specs[option].variable,
                                     arguments_value(arguments, option)));
    if (!arguments_value(arguments, OPTION_STORE))
        return 0;

    /* Absolute, so that children that start in other folders share the store. */
    char store[PATH_MAX];
    TRY(arguments_store(arguments, store));
    return preload_set_variable(option_specs[OPTION_STORE].variable, store);
}

int launch(const struct arguments *arguments) {
    char library[PATH_MAX];
    TRY(preload_find_library(library));
    TRY(preload_library(library));
    TRY(preload_python_module());
    TRY(export_settings(arguments));
    execvp(arguments->program[0], arguments->program);
    int error = errno;
    if (error == ENOENT && !strchr(*arguments->program, '/') &&
        access(*arguments->program, F_OK) == 0)
        return fail_errno(error, "cannot run '%s' from PATH; put ./ or its interpreter before it",
                          arguments->program[0]);
    return fail_errno(error, "cannot run '%s'", arguments->program[0]);
}
