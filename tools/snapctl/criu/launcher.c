#include "tools/snapctl/criu/launcher.h"

#include <errno.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tools/snapctl/base/mount_namespace.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/confinement.h"

/* Where the dump has a higher limit than these, CRIU fails to set it, and the copy keeps these. */
static int take_limits(struct rlimit limits[RLIM_NLIMITS]) {
    limits[RLIMIT_NOFILE].rlim_cur = limits[RLIMIT_NOFILE].rlim_max;
    for (int i = 0; i < RLIM_NLIMITS; i++) {
        struct rlimit own;
        if (setrlimit(i, &limits[i]) < 0 &&
            (getrlimit(i, &own) < 0 || own.rlim_max > limits[i].rlim_max))
            return fail_errno(errno, "cannot take the caller's limits");
    }
    if (prctl(PR_CAPBSET_DROP, CAP_SYS_RESOURCE) < 0 ||
        setns(CONFINEMENT_CGROUPS_FD, CLONE_NEWCGROUP) < 0)
        return fail_errno(errno, "cannot confine CRIU");
    return 0;
}

static int launch(char **words) {
    struct confinement wanted;
    int error = pread_all(CONFINEMENT_FD, &wanted, sizeof wanted, 0);
    if (error)
        return fail_errno(error, "cannot read how to confine CRIU");
    TRY(mount_own_proc());
    if (wanted.restores)
        TRY(take_limits(wanted.credentials.limits));
    if (setenv(CONFINED_VARIABLE, "1", 1) == 0)
        execv(*words, words);
    return fail_errno(errno, "cannot run %s", *words);
}

int launcher_main(char **argv) {
    int result = launch(argv + 1);
    print_error(failure_text());
    return -result;
}
