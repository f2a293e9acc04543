#include "tools/snapctl/fit/owner.h"

#include <errno.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/snapctl/print/output.h"

bool owner_begin(const json_t *entry) {
    (void)setfsgid((gid_t)json_number(entry, "group"));
    (void)setfsuid((uid_t)json_number(entry, "user"));
    return true;
}

void owner_end(const bool *begun) {
    (void)begun;
    int error = errno;
    (void)setfsuid(geteuid());
    (void)setfsgid(getegid());
    errno = error;
}

void make_parents(const char *path) {
    AUTO_FREE char *partial = must(strdup(path));
    for (char *slash = partial; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        (void)mkdir(partial, 0755);
        *slash = '/';
    }
}
