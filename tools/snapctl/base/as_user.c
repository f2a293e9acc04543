#include "tools/snapctl/base/as_user.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/path_walk.h"

static json_t *groups_of(pid_t pid) {
    static const char key[] = "Groups:";
    json_t *groups = json_array();
    AUTO_FREE char *line = process_find_line(pid, "status", key);
    for (char *at = line ? line + strlen(key) : NULL, *end; at; at = end) {
        unsigned long group = strtoul(at, &end, 10);
        if (end == at)
            break;
        json_add(groups, json_count(group));
    }
    return groups;
}

void owner_describe(const struct process *process, const struct statx *file, json_t *entry) {
    json_put(entry, "user", json_count(process->uid));
    json_put(entry, "group", json_count(process->gid));
    if (process->uid == 0)
        return;
    json_put(entry, "groups", groups_of(process->pid));
    if (file) {
        json_put(entry, "device", json_count(makedev(file->stx_dev_major, file->stx_dev_minor)));
        json_put(entry, "inode", json_count(file->stx_ino));
    }
}

static bool can_swap(const struct process *process, const char *path, bool trusts_sticky) {
    if (process->uid == 0)
        return false;
    AUTO_JSON json_t *groups = groups_of(process->pid);
    struct credentials its = {.uid = process->uid, .gid = process->gid};
    for (; its.group_count < MIN(json_array_size(groups), CALLER_GROUPS_MAX); its.group_count++)
        its.groups[its.group_count] =
            (gid_t)json_integer_value(json_array_get(groups, its.group_count));
    AUTO_CLOSE int root = open(process_path(process->pid, "root").text, O_PATH | O_CLOEXEC);
    struct path_walk walk;
    path_walk(root, path + strspn(path, "/"), &its, 1, trusts_sticky, &walk);
    close_pointed(&walk.folder);
    return walk.user != NULL;
}

bool owner_can_swap(const struct process *process, const char *path) {
    return can_swap(process, path, true);
}

bool owner_needs_sticky(const struct process *process, const char *path, int rights) {
    if (!can_swap(process, path, false) || can_swap(process, path, true))
        return false;
    AUTO_CLOSE int root = open(process_path(process->pid, "root").text, O_PATH | O_CLOEXEC);
    AUTO_JSON json_t *owner = json_object();
    owner_describe(process, NULL, owner);
    AS_OWNER_OF(owner);
    return faccessat(root, path + strspn(path, "/"), rights, AT_EACCESS) < 0 && errno == EACCES;
}

/* glibc's setgroups() would change every thread's. */
struct own_groups owner_begin(const json_t *entry) {
    const json_t *groups = json_object_get(entry, "groups");
    struct own_groups own = {0};
    if (caller) /* whose rights this thread has already, whatever the entry says */
        return own;
    if (groups) {
        own.ids = allocate((size_t)getgroups(0, NULL), sizeof(gid_t));
        own.count = getgroups(getgroups(0, NULL), own.ids);
        AUTO_FREE gid_t *ids = allocate(json_array_size(groups), sizeof *ids);
        for (size_t i = 0; i < json_array_size(groups); i++)
            ids[i] = (gid_t)json_integer_value(json_array_get(groups, i));
        (void)syscall(SYS_setgroups, json_array_size(groups), ids);
    }
    (void)setfsgid((gid_t)json_number(entry, "group"));
    (void)setfsuid((uid_t)json_number(entry, "user"));
    return own;
}

void owner_end(const struct own_groups *groups) {
    int error = errno;
    (void)setfsuid(geteuid());
    (void)setfsgid(getegid());
    if (groups->ids)
        (void)syscall(SYS_setgroups, groups->count, groups->ids);
    free(groups->ids);
    errno = error;
}

static int open_as_user(const json_t *entry, const char *path, int flags) {
    AS_OWNER_OF(entry);
    return open(path, flags);
}

int owner_open(const json_t *entry, const char *path, int flags) {
    flags |= O_CLOEXEC | O_NOCTTY;
    int fd = open_as_user(entry, path, flags);
    if (fd >= 0 || errno != EACCES)
        return fd;
    struct open_how how = {.flags = (unsigned)flags, .resolve = RESOLVE_NO_SYMLINKS};
    struct stat status;
    fd = (int)syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
    if (fd >= 0 && (fstat(fd, &status) < 0 || status.st_ino != json_number(entry, "inode") ||
                    status.st_dev != json_number(entry, "device")))
        close_pointed(&fd);
    errno = EACCES;
    return fd;
}
