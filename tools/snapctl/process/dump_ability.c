#include "tools/snapctl/process/dump_ability.h"

#include <sys/prctl.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "common/store/store.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/criu/probe.h"

#define FIRST_USER_NAMESPACE 0xEFFFFFFDU /* the inode that the kernel always gives it */

bool action_is_dump(const char *action) {
    enum signal_action parsed;
    return action && parse_signal_action(action, &parsed) == 0 &&
           (parsed == ON_SIGNAL_DUMP || parsed == ON_SIGNAL_DUMP_EXIT);
}

bool process_dumps_on_signal(pid_t pid) {
    AUTO_FREE char *action = process_variable(pid, "GPUSNAP_ON_SIGNAL");
    return action_is_dump(action);
}

int dump_ability_check(const char *store) {
    CLEANUP(store_close_pointed) struct store *opened = NULL;
    if (criu_is_agents())
        return 0;
    TRY(criu_probe((char[32]){0}));
    if (prctl(PR_GET_SECCOMP) > 0)
        return fail(OUTCOME_REFUSED,
                    "CRIU cannot dump from under a seccomp filter; in a container, "
                    "use `--security-opt seccomp=unconfined`");
    if (process_namespace(getpid(), "user") != FIRST_USER_NAMESPACE)
        return fail(OUTCOME_REFUSED,
                    "CRIU cannot work in a user namespace; use a container that is not rootless");
    if (access("/tmp", W_OK) < 0)
        return fail(OUTCOME_REFUSED,
                    "CRIU needs a /tmp that it can write; give the program one, as "
                    "with `docker run --tmpfs /tmp` or PrivateTmp=yes");
    return store_open(store, STORE_WRITE, &opened);
}
