#include "tools/snapctl/agent/owner.h"

#include <sys/stat.h>

#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"

#define KUBELETS_FOLDER "/var/log/containers"
#define CONTAINER_ID_DIGITS 64

/* Gives the outermost id in a pod's cgroup, and ends the path at that container's own folder. What
 * lies below it may be the pod's doing. containerd uses k8s.io if the kubelet makes no cgroups. */
static const char *find_container(char *path) {
    char *at = strstr(path, "kubepods") ?: strstr(path, "/k8s.io/");
    while (at && *at && strspn(at, "0123456789abcdef") < CONTAINER_ID_DIGITS)
        at++;
    if (!at || !*at)
        return NULL;
    *strchrnul(at, '/') = '\0';
    return at;
}

/* Just after it has started a container, the kubelet makes POD_NAMESPACE_CONTAINER-ID.log. None of
 * those names can have an underscore. */
static int find_namespace(const char *id, char ret_name[OWNER_NAME_SIZE]) {
    AUTO_FREE char *ending = text_format("-%.*s.log", CONTAINER_ID_DIGITS, id);
    AUTO_LISTING struct listing logs = listing_read(AT_FDCWD, KUBELETS_FOLDER);
    for (int i = 0; i < logs.count; i++) {
        const char *before = strchr(logs.entries[i]->d_name, '_');
        const char *after = before ? strchr(before + 1, '_') : NULL;
        if (after && strstr(after, ending)) {
            (void)snprintf(ret_name, OWNER_NAME_SIZE, "namespace-%.*s", (int)(after - before - 1),
                           before + 1);
            return 0;
        }
    }
    return fail(OUTCOME_RETRY,
                "the agent cannot learn your pod's namespace: its " KUBELETS_FOLDER
                " has no log of container %.12s",
                id);
}

/* A user who has been given a cgroup can make others of any name below it, or have root's programs
 * make them. */
static bool is_roots_throughout(const char *folder) {
    AUTO_FREE char *path = must(strdup(folder));
    struct stat status;
    for (char *slash; (slash = strrchr(path, '/')); *slash = '\0')
        if (stat(path, &status) < 0 || status.st_uid != 0)
            return false;
    return true;
}

int owner_of(const struct peer *peer, char ret_name[OWNER_NAME_SIZE]) {
    AUTO_FREE char *lines = must(strdup(peer->cgroups));
    for (char *rest = lines, *line; (line = strsep(&rest, "\n"));) {
        AUTO_FREE char *folder = cgroup_folder(line);
        const char *id = find_container(folder);
        if (id && !is_roots_throughout(folder))
            return fail(OUTCOME_REFUSED,
                        "your cgroup is named as a pod's, but the agent does not see %s as root's",
                        folder);
        if (id)
            return find_namespace(id, ret_name);
    }
    (void)snprintf(ret_name, OWNER_NAME_SIZE, "user-%u", peer->caller.credentials.uid);
    return 0;
}
