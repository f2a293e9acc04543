#include "tools/snapctl/criu/probe.h"

#include <errno.h>
#include <libgen.h>
#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"

#define OLDEST_MAJOR 4
#define OLDEST_MINOR 2
#define GET_IT "run `snapctl get-criu`"

/* What get-criu installs would not take the place of one that is named. */
static const char *remedy(void) {
    return setting_get("GPUSNAP_CRIU") ? "name CRIU 4.2 with --criu or GPUSNAP_CRIU, or "
                                         "leave those out and " GET_IT
                                       : GET_IT;
}

/* Gives the real path, if only root can write that and the folders above it. */
static int resolve_roots_own(const char *path, char ret_path[PATH_MAX]) {
    char part[PATH_MAX];
    if (!realpath(path, ret_path))
        return fail_errno(errno, "cannot look at %s", path);
    COPY_TEXT(part, ret_path);
    for (char *name = part;; name = dirname(name)) {
        struct stat status;
        if (stat(name, &status) < 0 || status.st_uid != 0 || status.st_mode & (S_IWGRP | S_IWOTH))
            return fail(OUTCOME_REFUSED, "others than root can write to %s", name);
        if (strcmp(name, "/") == 0)
            return 0;
    }
}

/* Distributions put it in an sbin, which the PATH of a service or a user may lack. Root runs one
 * that a user could have replaced only if it is named. */
static int search(const char *named, char **ret_path) {
    AUTO_FREE char *folders = text_format("%s:%s:" SYSTEM_PATH, named ? "" : INSTALLED_CRIU_FOLDER,
                                          setting_get("PATH") ?: "");
    AUTO_FREE char *passed_over = NULL;
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));) {
        AUTO_FREE char *file = text_format("%s/%s", folder, named ?: "criu");
        char real[PATH_MAX];
        if (*folder != '/' || !is_executable(file))
            continue;
        if (named || (resolve_roots_own(folder, real) == 0 && resolve_roots_own(file, real) == 0)) {
            *ret_path = must(strdup(named ? file : real));
            return 0;
        }
        passed_over = passed_over ?: text_format("%s, since %s", file, failure_text());
    }
    if (passed_over)
        return fail(OUTCOME_REFUSED, "root will not run %s; " GET_IT ", or name it with --criu",
                    passed_over);
    return named ? fail(OUTCOME_REFUSED, "there is no '%s' in PATH; %s", named, remedy())
                 : fail(OUTCOME_REFUSED, "CRIU is not installed; " GET_IT);
}

int criu_find(char **ret_path) {
    const char *name = setting_get("GPUSNAP_CRIU");
    if (!name || !strchr(name, '/'))
        return search(name, ret_path);
    char path[PATH_MAX];
    TRY(parse_path(name, path));
    if (access(path, X_OK) < 0)
        return fail(OUTCOME_REFUSED, "cannot run %s: %s; %s", path, strerror(errno), remedy());
    *ret_path = must(strdup(path));
    return 0;
}

bool criu_has_capability(unsigned number) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = {0};
    (void)syscall(SYS_capget, &header, held);
    return held[CAP_TO_INDEX(number)].effective & CAP_TO_MASK(number);
}

static int need(unsigned number, const char *name) {
    if (criu_has_capability(number))
        return 0;
    return fail(OUTCOME_REFUSED,
                "CRIU needs CAP_%s, which this process lacks; an administrator grants it "
                "with `docker run --cap-add %s` (or --privileged), in a pod's "
                "securityContext, or in a service's CapabilityBoundingSet",
                name, name);
}

#define NEED(name) TRY(need(CAP_##name, #name))

static bool is_agents;

void criu_leave_to_agent(void) {
    is_agents = true;
}

bool criu_is_agents(void) {
    return is_agents;
}

int criu_check_privilege(void) {
    if (geteuid() != 0)
        return fail(OUTCOME_REFUSED,
                    "CRIU needs root, with CAP_SYS_ADMIN and CAP_SYS_PTRACE; run snapctl under "
                    "sudo, or ask an administrator to start `snapctl agent`");
    NEED(SYS_ADMIN);
    NEED(SYS_PTRACE);
    NEED(NET_ADMIN);
    return 0;
}

int criu_check_restoring(bool has_other_users) {
    NEED(SYS_CHROOT);
    if (access("/proc/self/ns/time", F_OK) == 0)
        NEED(SYS_TIME);
    if (!has_other_users)
        return 0;
    NEED(SETUID);
    NEED(SETGID);
    NEED(SETPCAP); /* CRIU would hang */
    return 0;
}

static int read_version(const char *path, char ret_version[32]) {
    char text[FAILURE_TEXT_MAX];
    const char *const words[] = {path, "--version", NULL};
    int result = spawn_and_wait((struct spawn){.path = path, .words = words}, text, NULL);
    if (result < 0)
        return result == -OUTCOME_RETRY ? result
                                        : fail(OUTCOME_REFUSED, "%s; %s", failure_text(), remedy());
    const char *line = strstr(text, "Version:");
    if (!line || sscanf(line, "Version: %31s", ret_version) != 1)
        return fail(OUTCOME_REFUSED, "%s does not give a version as CRIU does; %s", path, remedy());
    return 0;
}

int criu_check_program(char ret_version[32]) {
    *ret_version = '\0';
    AUTO_FREE char *path = NULL;
    TRY(criu_find(&path));
    TRY(read_version(path, ret_version));
    char *rest;
    long major = strtol(ret_version, &rest, 10), minor = *rest ? strtol(rest + 1, NULL, 10) : 0;
    if (major < OLDEST_MAJOR || (major == OLDEST_MAJOR && minor < OLDEST_MINOR))
        return fail(OUTCOME_REFUSED, "%s is CRIU %s, which is too old; %s", path, ret_version,
                    remedy());
    /* It asks its helper to fill such a memfd before it has started that. The library maps one, so
     * a dump would end a program that this CRIU cannot bring back. */
    if (strcmp(ret_version, "4.3") == 0)
        return fail(OUTCOME_REFUSED,
                    "%s is CRIU 4.3, which cannot restore a private mapping of a memfd; %s", path,
                    remedy());
    if (syscall(SYS_mount_setattr, -1, NULL, 0, NULL, 0) < 0 && errno == ENOSYS)
        return fail(OUTCOME_REFUSED, "dumps need Linux 5.12 or later, to confine a copy");
    return 0;
}

int criu_probe(char ret_version[32]) {
    *ret_version = '\0';
    TRY(criu_check_privilege());
    return criu_check_program(ret_version);
}
