/* Typed paths, and where the store and the agent are. */
#include <errno.h>
#include <pwd.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/settings/agent_socket.h"
#include "common/settings/parse_values.h"
#include "common/settings/string_span.h"

/* The home of the user named after a "~", or the caller's if there is no name. */
static int find_home(struct span name, char ret_path[PATH_MAX]) {
    const char *home = name.length ? NULL : setting_get("HOME");
    char user[LOGIN_NAME_MAX], strings[4096];
    struct passwd entry, *found = NULL;
    (void)snprintf(user, sizeof user, "%.*s", (int)name.length, name.start);
    if (name.length)
        (void)getpwnam_r(user, &entry, strings, sizeof strings, &found);
    else if (!home)
        (void)getpwuid_r(geteuid(), &entry, strings, sizeof strings, &found);
    if (found)
        home = found->pw_dir;
    if (!home || *home != '/' || strlen(home) >= PATH_MAX)
        return fail(OUTCOME_USAGE, "'~%s' names no home folder; give the store's full path", user);
    memcpy(ret_path, home, strlen(home) + 1);
    return 0;
}

/* Appends each component but ".". A ".." stays, because what it follows may be a link. */
static bool append_components(char path[PATH_MAX], struct span rest) {
    size_t length = strlen(path);
    while (length && path[length - 1] == '/')
        length--;
    for (const char *next = rest.start, *end = next + rest.length; next < end;) {
        struct span part = {next, MIN(strcspn(next, "/"), (size_t)(end - next))};
        next += part.length + 1;
        if (part.length == 0 || span_is(part, "."))
            continue;
        if (length + 1 + part.length >= PATH_MAX)
            return false;
        path[length++] = '/';
        memcpy(path + length, part.start, part.length);
        length += part.length;
    }
    if (length == 0)
        path[length++] = '/';
    path[length] = '\0';
    return true;
}

int parse_path(const char *text, char ret_path[PATH_MAX]) {
    struct span rest = span_trimmed(text);
    char path[PATH_MAX] = "";
    if (rest.length == 0)
        return fail(OUTCOME_USAGE, "the path is empty");
    if (span_take_word(&rest, "~")) {
        struct span user = {rest.start, MIN(strcspn(rest.start, "/"), rest.length)};
        TRY(find_home(user, path));
        rest = (struct span){rest.start + user.length, rest.length - user.length};
    } else if (*rest.start != '/' && !getcwd(path, sizeof path)) {
        return fail_errno(errno, "cannot find the folder that '%s' is relative to", text);
    }
    if (!append_components(path, rest))
        return fail(OUTCOME_USAGE, "the path '%.32s...' is over %d bytes long", text, PATH_MAX - 1);
    memcpy(ret_path, path, strlen(path) + 1);
    return 0;
}

int default_store(char ret_path[PATH_MAX]) {
    const char *store = setting_get("GPUSNAP_STORE");
    if (store)
        return parse_path(store, ret_path);

    /* The XDG specification says to ignore a relative path. */
    const char *data = setting_get("XDG_DATA_HOME");
    TRY(parse_path(data && strchr("/~", *data) ? data : "~/.local/share", ret_path));
    if (!append_components(ret_path, span_trimmed("gpusnap")))
        return fail(OUTCOME_USAGE, "the default store's path is too long; set GPUSNAP_STORE");
    return 0;
}

/* The folder outlasts an agent. A job that took a restart for no agent would start cold. */
bool agent_is_set_up(void) {
    const char *path = setting_get(AGENT_VARIABLE);
    return geteuid() != 0 && (path ? strcmp(path, "none") != 0 : access(AGENT_FOLDER, F_OK) == 0);
}
