/* `snapctl run`: starts a program under the library, or its dump in its place. */
#include <errno.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/commands/start_copy.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/process/foreground.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/open.h"

/* A tag such as 70b must not be taken for the start of some other snapshot's id. */
static int find_dump(const char *path, const char *name, struct snapshot_info *ret_info) {
    int result = metadata_find_named(path, name, ret_info);
    if (result == -OUTCOME_MISSING && strlen(name) == SNAPSHOT_ID_SIZE - 1)
        return stored_find(path, name, ret_info);
    return result;
}

static int try_to_restore(const struct arguments *arguments, const char *name) {
    char store[PATH_MAX];
    struct snapshot_info info;
    TRY(arguments_store(arguments, store));
    TRY(find_dump(store, name, &info));
    return start_copy(arguments, store, info.id, true);
}

/* Pid 1 cannot be dumped, so snapctl keeps that place, and the program is its child. */
static int launch_below(const struct arguments *arguments) {
    (void)setsid();
    foreground_hold_signals(true);
    pid_t pid = fork();
    if (pid < 0)
        return fail_errno(errno, "cannot start '%s'", arguments->program[0]);
    if (pid > 0)
        exit(foreground_wait(pid, NULL));
    foreground_hold_signals(false);
    return launch(arguments);
}

int command_run(const struct arguments *arguments) {
    const char *name = arguments_value(arguments, OPTION_RESTORE);
    if (!name)
        return launch(arguments);

    struct rlimit descriptors;
    (void)getrlimit(RLIMIT_NOFILE, &descriptors);
    (void)try_to_restore(arguments, name);
    print_warning("starting cold: %s", failure_text());
    (void)setrlimit(RLIMIT_NOFILE, &descriptors);
    gpus_unprepare();
    /* So that the next start finds what this one dumps. */
    if (!setting_get("GPUSNAP_TAG") && check_tag(name) == 0)
        (void)setenv("GPUSNAP_TAG", name, 1);
    return getpid() == 1 ? launch_below(arguments) : launch(arguments);
}
