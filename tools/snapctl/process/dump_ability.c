#include "tools/snapctl/process/dump_ability.h"

#include <sys/prctl.h>

#include "common/settings/parse_values.h"
#include "common/store/store.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/criu/probe.h"

#define SETTING "GPUSNAP_ON_SIGNAL="

bool action_is_dump(const char *action) {
    enum signal_action parsed;
    return action && parse_signal_action(action, &parsed) == 0 &&
           (parsed == ON_SIGNAL_DUMP || parsed == ON_SIGNAL_DUMP_EXIT);
}

bool process_dumps_on_signal(pid_t pid) {
    AUTO_FCLOSE FILE *file = process_open(pid, "environ");
    AUTO_FREE char *entry = NULL;
    for (size_t capacity = 0; file && getdelim(&entry, &capacity, '\0', file) > 0;)
        if (text_starts_with(entry, SETTING))
            return action_is_dump(entry + strlen(SETTING));
    return false;
}

int dump_ability_check(const char *store) {
    CLEANUP(store_close_pointed) struct store *opened = NULL;
    TRY(criu_check_privilege());
    TRY(criu_probe((char[32]){0}));
    if (prctl(PR_GET_SECCOMP) > 0)
        return fail(OUTCOME_REFUSED,
                    "CRIU cannot dump from under a seccomp filter; in a container, "
                    "use `--security-opt seccomp=unconfined`");
    return store_open(store, STORE_WRITE, &opened);
}
