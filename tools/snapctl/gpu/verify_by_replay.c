#include "tools/snapctl/gpu/verify_by_replay.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/wait.h>

#include "common/base/loaded_libraries.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/spawn.h"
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

int verify_by_replay(const char *id, const char *store) {
    char library[PATH_MAX];
    TRY(preload_find_library(library));
    TRY(preload_library(library));
    TRY(preload_set_restore(id, store));
    (void)unsetenv("GPUSNAP_LOG"); /* so that only what went wrong is said */

    (void)signal(SIGCHLD, SIG_DFL); /* if it was left ignored, the status would be lost */
    const char *const words[] = {VERIFY_BY_REPLAY_NAME, NULL};
    char messages[FAILURE_TEXT_MAX];
    int status = W_EXITCODE(OUTCOME_FAILED, 0);
    TRY(spawn_and_wait((struct spawn){"/proc/self/exe", words, .inherits = true}, messages,
                       &status));
    if (WIFSIGNALED(status))
        return fail(OUTCOME_FAILED, "the replay ended: %s", strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) == 0)
        return 0;
    AUTO_FREE char *text = text_one_line(messages);
    return fail(WEXITSTATUS(status) == OUTCOME_RETRY ? OUTCOME_RETRY : OUTCOME_FAILED,
                "the replay failed: %s", text);
}
