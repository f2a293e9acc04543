#include "tools/snapctl/criu/log.h"

#include <errno.h>
#include <sys/stat.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"

#define CRIU_ERRORS 1
#define CRIU_DEBUG 4
#define QUOTED_MAX 4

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

/* An error reads "(time) pid: Error (file:line): text". The first ones give the cause. A log with
 * none is quoted as it is, since it is then from whatever failed to start criu. */
int criu_log_explain(int log, const char *summary) {
    AUTO_FREE char *text = read_log(log);
    bool short_of_room = strstr(text, strerror(ENOSPC)) || strstr(text, strerror(ENOMEM));
    bool only_errors = strstr(text, "Error (") != NULL;
    bool lacks_loopback = strstr(text, "kerndat_tcp_repair failed") != NULL;
    failure_set("%s", summary);
    unsigned quoted = 0;
    for (char *rest = text, *line; quoted < QUOTED_MAX && (line = strsep(&rest, "\n"));) {
        const char *error = strstr(line, "Error (");
        if (is_noise(line) || (only_errors && !error))
            continue;
        failure_set("%s%s %s", failure_text(), quoted++ ? ";" : ":",
                    error ? error + strlen("Error ") : line);
    }
    if (lacks_loopback)
        failure_set("%s; CRIU needs the loopback interface to be up", failure_text());
    return short_of_room ? -(int)OUTCOME_RETRY : -(int)OUTCOME_FAILED;
}

void criu_log_show(int log) {
    if (criu_log_level() != CRIU_DEBUG)
        return;
    AUTO_FREE char *text = read_log(log);
    (void)fputs(text, stderr);
}
