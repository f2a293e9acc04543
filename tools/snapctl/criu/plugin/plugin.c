/* Keeps CRIU alive while it has the tree, and has it pass over the GPU devices that a forked worker
 * has inherited. snapctl has refused all other devices by then, and gives a copy new ones in their
 * place. */
#include <errno.h>
#include <signal.h>
#include <sys/stat.h>

#include "tools/snapctl/criu/plugin/confine.h"
#include "tools/snapctl/criu/plugin/user_calls.h"

#define HOOK __attribute__((visibility("default")))
#define STAGE_RESTORE 2

HOOK int cr_plugin_init(int stage);
HOOK int cr_plugin_dump_file(int fd, int id);
HOOK int cr_plugin_handle_device_vma(int fd, const struct stat *status);

/* CRIU runs code of its own on each thread of the tree. If it dies then, the thread runs into a
 * breakpoint, which ends the program. This comes before it touches the tree. It sets the handlers
 * that it needs later, and a fault still ends it. */
int cr_plugin_init(int stage) {
    if (confine() < 0 || (stage == STAGE_RESTORE && user_calls_start() < 0))
        return -1;
    proc_keep();
    for (int number = 1; number < NSIG && stage != STAGE_RESTORE; number++)
        if (number != SIGCHLD)
            (void)signal(number, SIG_IGN);
    return 0;
}

int cr_plugin_handle_device_vma(int fd, const struct stat *status) {
    (void)fd;
    return S_ISCHR(status->st_mode) ? 0 : -ENOTSUP;
}

int cr_plugin_dump_file(int fd, int id) {
    (void)id;
    struct stat status;
    return fstat(fd, &status) < 0 ? -ENOTSUP : cr_plugin_handle_device_vma(fd, &status);
}
