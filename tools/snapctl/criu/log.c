#include "tools/snapctl/criu/log.h"

#include <sys/stat.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/confinement.h"

#define CRIU_ERRORS 1
#define CRIU_DEBUG 4
#define QUOTED_MAX 4
#define PATH_PROBLEM                                                                               \
    "a path of the program's leads where its user may not go; put back what was there"

unsigned criu_log_level(void) {
    const char *setting = setting_get("GPUSNAP_LOG");
    enum log_level level = LEVEL_WARN;
    if (setting)
        KEEPING_FAILURE((void)parse_log_level(setting, &level));
    return level == LEVEL_DEBUG ? CRIU_DEBUG : CRIU_ERRORS;
}

static char *read_log(int log) {
    struct stat status;
    size_t size = fstat(log, &status) == 0 ? (size_t)status.st_size : 0;
    char *text = allocate(size + 1, 1);
    (void)pread_all(log, text, size, 0);
    return text;
}

/* criu complains of its limit on descriptors wherever it may not raise it, and carries on. */
static bool is_noise(const char *line) {
    return !*line || strstr(line, "RLIMIT_NOFILE for self") || strstr(line, "ing FAILED");
}

/* What cannot be foreseen, by a piece of CRIU's error. */
static const struct meaning {
    const char *piece;
    enum outcome outcome;
    const char *text;
} meanings[] = {
    {"No space left on device", OUTCOME_RETRY,
     "the space for CRIU's image ran out; free some memory, or some room in /var/tmp"},
    {"Cannot allocate memory", OUTCOME_RETRY, "the host is short of memory"},
    {"Too many open files", OUTCOME_RETRY, "descriptors ran out; raise `ulimit -n` for snapctl"},
    {"kerndat_tcp_repair failed", OUTCOME_FAILED, "CRIU needs the loopback interface to be up"},
    {"Fail to make dir /tmp", OUTCOME_REFUSED,
     "CRIU needs a /tmp that it can write, in the program's own view; give the program one, as "
     "with `docker run --tmpfs /tmp` or PrivateTmp=yes"},
    {"Can't get rlimit", OUTCOME_REFUSED,
     "the tree has processes of several users, for which CRIU needs CAP_SYS_RESOURCE; grant that"},
    {"Address already in use", OUTCOME_REFUSED,
     "an address that the process listens on is in use, perhaps by the original or another copy; "
     "end that, or restore in another network namespace"},
    {"on restore: Permission denied", OUTCOME_REFUSED, PATH_PROBLEM},
    {"on restore: Too many levels", OUTCOME_REFUSED, PATH_PROBLEM},
    {"]: Permission denied", OUTCOME_REFUSED, PATH_PROBLEM}, /* a named pipe */
    {"lease: Permission denied", OUTCOME_REFUSED,
     "the program had a lease on a file that is not its user's; put its own file back"},
    {"Can't bind id", OUTCOME_REFUSED,
     "the program's user cannot bind the path of a Unix socket again; put back its folder"},
    {"fsnotify: \tCan't dump that handle", OUTCOME_REFUSED, CRIU_WATCH_PROBLEM},
    {"Can't find suitable path for handle", OUTCOME_REFUSED, CRIU_WATCH_PROBLEM},
    {"netlink: The socket has data", OUTCOME_RETRY,
     "the program has yet to read a netlink socket; try again when it has"},
    {"on an in-flight socket", OUTCOME_RETRY,
     "the program has yet to accept a Unix connection that has data; try again when it has"},
    {"Control messages in queue", OUTCOME_RETRY,
     "the program has yet to read credentials from a Unix socket; try again when it has"},
    {FILTER_PROBLEM, OUTCOME_REFUSED,
     "you are under a seccomp filter, so the agent lifts none of the program's; have the profile "
     "allow the call that CRIU needs"},
    {"Timeout reached", OUTCOME_RETRY,
     "a process would not stop, perhaps as it waits for a disk; try again, or raise --timeout"},
    {"", OUTCOME_FAILED,
     "CRIU met something that gpusnap did not foresee. The program, or the dump, is as it was. "
     "Please report this, with the output under GPUSNAP_LOG=debug"},
};

/* An error reads "(time) pid: Error (file:line): text". The first ones give the cause. A log with
 * none is quoted as it is, since it is then from whatever failed to start criu. */
int criu_log_explain(int log, const char *summary) {
    AUTO_FREE char *text = read_log(log);
    const struct meaning *meaning = meanings;
    while (!strstr(text, meaning->piece))
        meaning++;
    bool only_errors = strstr(text, "Error (") != NULL;
    failure_set("%s. %s", meaning->text, summary);
    unsigned quoted = 0;
    for (char *rest = text, *line; quoted < QUOTED_MAX && (line = strsep(&rest, "\n"));) {
        const char *error = strstr(line, "Error (");
        if (is_noise(line) || (only_errors && !error))
            continue;
        failure_set("%s%s %s", failure_text(), quoted++ ? ";" : ":",
                    error ? error + strlen("Error ") : line);
    }
    return -(int)meaning->outcome;
}

void criu_log_show(int log) {
    if (criu_log_level() != CRIU_DEBUG)
        return;
    AUTO_FREE char *text = read_log(log);
    (void)fputs(text, stderr);
}
