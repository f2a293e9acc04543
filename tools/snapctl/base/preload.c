#include "tools/snapctl/base/preload.h"

#include <errno.h>
#include <libgen.h>
#include <unistd.h>

#include "common/base/loaded_libraries.h"
#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"

static int find_own_folder(char ret_path[PATH_MAX]) {
    char own_path[PATH_MAX] = "";
    if (readlink("/proc/self/exe", own_path, sizeof own_path - 1) < 0)
        return fail_errno(errno, "cannot find snapctl's own file in /proc/self/exe");
    (void)snprintf(ret_path, PATH_MAX, "%s", dirname(own_path));
    return 0;
}

int find_installed(const char *name, const char *const *places, char ret_path[PATH_MAX]) {
    char folder[PATH_MAX];
    TRY(find_own_folder(folder));
    for (const char *const *place = places; *place; place++) {
        AUTO_FREE char *path = text_format("%s/%s/%s", folder, *place, name);
        if (access(path, R_OK) == 0 && realpath(path, ret_path))
            return 0;
    }
    return fail(OUTCOME_FAILED, "cannot find %s in %s/%s; install gpusnap again", name, folder,
                *places);
}

int preload_find_library(char ret_path[PATH_MAX]) {
    /* The last is its place in a build tree. */
    static const char *const places[] = {
        ("../" INSTALLED_LIBDIR),  "../lib",     "../lib64",
        "../lib/x86_64-linux-gnu", "../../shim", NULL,
    };
    return find_installed(LIBRARY_NAME, places, ret_path);
}

int preload_set_variable(const char *name, const char *value) {
    if ((value ? setenv(name, value, 1) : unsetenv(name)) < 0)
        return fail_errno(errno, "cannot set %s", name);
    return 0;
}

/* Adds to a list that the loader splits at any of the separators, unless the entry is in it. */
static int append_once(const char *name, const char *separators, const char *entry) {
    const char *old = setting_get(name);
    if (!old)
        return preload_set_variable(name, entry);
    AUTO_FREE char *copy = must(strdup(old));
    for (char *rest = copy, *item; (item = strsep(&rest, separators));)
        if (strcmp(item, entry) == 0)
            return 0;
    AUTO_FREE char *value = text_format("%s:%s", old, entry);
    return preload_set_variable(name, value);
}

/* The loader has no quoting. It splits LD_PRELOAD at " :", and LD_LIBRARY_PATH at ":;". */
int preload_check_path(const char *path) {
    if (strpbrk(path, " :") && strpbrk(path, ":;"))
        return fail(OUTCOME_FAILED,
                    "cannot preload %s, because the loader would split that path; move gpusnap "
                    "to a folder with no ':' or ';' in its name",
                    path);
    return 0;
}

int preload_library(const char *path) {
    if (library_is_loaded(LIBRARY_NAME)) /* perhaps another copy, and two would wrap each other */
        return 0;
    TRY(preload_check_path(path));
    if (!strchr(path, ' '))
        return append_once("LD_PRELOAD", " :", path);

    AUTO_FREE char *copy = must(strdup(path));
    TRY(append_once("LD_LIBRARY_PATH", ":;", dirname(copy)));
    return append_once("LD_PRELOAD", " :", LIBRARY_NAME);
}

int preload_python_module(void) {
    char folder[PATH_MAX];
    TRY(find_own_folder(folder));
    AUTO_FREE char *place = text_format("%s/../share/gpusnap/python", folder);
    if (!realpath(place, folder) || strchr(folder, ':'))
        return 0;
    return append_once("PYTHONPATH", ":", folder);
}

int preload_set_restore(const char *id, const char *store) {
    AUTO_FREE char *value = text_format("%s:%s", id, store);
    return preload_set_variable(RESTORE_VARIABLE, value);
}
