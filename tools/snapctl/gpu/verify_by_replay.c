#include "tools/snapctl/gpu/verify_by_replay.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/loaded_libraries.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/gpu/driver.h"

static int replay(void) {
    /* The loader carries on without a library that it cannot preload, and cuInit would succeed. */
    if (!library_is_loaded(LIBRARY_NAME))
        return fail(OUTCOME_FAILED, LIBRARY_NAME " was not loaded");
    TRY(driver_start());
    CUresult (*through_library)(unsigned) = NULL;
    *(void **)&through_library = dlsym(RTLD_DEFAULT, "cuInit");
    return driver_check(through_library(0), "cuInit");
}

int verify_by_replay_main(void) {
    int result = replay();
    if (result < 0)
        (void)fprintf(stderr, "%s\n", failure_text());
    return -result;
}

/* All that the program writes goes to `messages_fd`. */
static int run_program(int messages_fd, int *ret_status) {
    char name[] = VERIFY_BY_REPLAY_NAME, path[PATH_MAX];
    if (!realpath("/proc/self/exe", path))
        return fail_errno(errno, "cannot find snapctl's own file");
    (void)signal(SIGCHLD, SIG_DFL); /* if it was left ignored, the status would be lost */

    pid_t pid;
    posix_spawn_file_actions_t actions;
    (void)posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_adddup2(&actions, messages_fd, STDOUT_FILENO);
    if (!error)
        error = posix_spawn_file_actions_adddup2(&actions, messages_fd, STDERR_FILENO);
    if (!error)
        error = posix_spawn(&pid, path, &actions, NULL, (char *[]){name, NULL}, environ);
    (void)posix_spawn_file_actions_destroy(&actions);
    if (!error && waitpid(pid, ret_status, 0) < 0)
        error = errno;
    return error ? fail_errno(error, "cannot run %s", path) : 0;
}

int verify_by_replay(const char *id, const char *store) {
    char library[PATH_MAX];
    TRY(library_find(library));
    TRY(library_preload(library));
    TRY(launch_set_restore(id, store));
    (void)unsetenv("GPUSNAP_LOG"); /* so that only what went wrong is said */

    AUTO_CLOSE int messages_fd = memfd_create("messages", MFD_CLOEXEC);
    if (messages_fd < 0)
        return fail_errno(errno, "cannot make a file for the replay's messages");
    int status = 0;
    TRY(run_program(messages_fd, &status));
    if (WIFSIGNALED(status))
        return fail(OUTCOME_FAILED, "the replay ended: %s", strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) == 0)
        return 0;

    char messages[FAILURE_TEXT_MAX] = "";
    (void)pread_all(messages_fd, messages, sizeof messages - 1, 0);
    AUTO_FREE char *text = text_one_line(messages);
    return fail(WEXITSTATUS(status) == OUTCOME_RETRY ? OUTCOME_RETRY : OUTCOME_FAILED,
                "the replay failed: %s", text);
}
