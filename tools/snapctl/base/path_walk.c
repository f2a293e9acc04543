#include "tools/snapctl/base/path_walk.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#define LINKS_MAX 40

static bool may_have_acl(int folder) {
    int fd = openat(folder, ".", O_RDONLY | O_CLOEXEC);
    bool lacks = fd >= 0 && fgetxattr(fd, "system.posix_acl_access", NULL, 0) < 0 &&
                 (errno == ENODATA || errno == EOPNOTSUPP);
    (void)close(fd);
    return !lacks;
}

static bool may_write(const struct credentials *user, int folder, const struct stat *status) {
    bool is_member = user->gid == status->st_gid;
    for (size_t i = 0; i < user->group_count; i++)
        is_member |= user->groups[i] == status->st_gid;
    return status->st_mode & S_IWOTH ||
           (status->st_mode & S_IWGRP && (is_member || may_have_acl(folder)));
}

/* A user can move another's file or link into a sticky folder. */
static bool can_swap(const struct credentials *user, int folder, const struct stat *status,
                     const struct stat *entry, bool trusts_sticky) {
    bool is_kept =
        trusts_sticky && status->st_mode & S_ISVTX && entry->st_uid != user->uid &&
        (S_ISDIR(entry->st_mode) || S_ISFIFO(entry->st_mode) || S_ISSOCK(entry->st_mode));
    return status->st_uid == user->uid || (!is_kept && may_write(user, folder, status));
}

/* A user may be serving it, and then says who owns what. */
static bool is_fuse(int fd) {
    struct statfs system;
    return fstatfs(fd, &system) < 0 || system.f_type == FUSE_SUPER_MAGIC;
}

/* Takes over `folder`. */
static void go_on(struct path_walk *walk, int folder, const char *rest) {
    if (*rest == '/') {
        (void)close(folder);
        folder = open("/", O_PATH | O_CLOEXEC);
    }
    (void)close(walk->folder);
    walk->folder = folder;
    rest += strspn(rest, "/");
    memmove(walk->rest, *rest ? rest : ".", MAX(strlen(rest), 1) + 1);
}

static bool follow(struct path_walk *walk, int link, const char *rest) {
    char path[PATH_MAX];
    ssize_t size = readlinkat(link, "", path, sizeof path);
    if (size <= 0 || (size_t)size + strlen(rest) >= sizeof path)
        return false;
    memcpy(path + size, rest, strlen(rest) + 1);
    go_on(walk, fcntl(walk->folder, F_DUPFD_CLOEXEC, 0), path);
    return true;
}

/* Returns whether there is further to go. Whatever is in doubt is left to the first user. */
static bool step(struct path_walk *walk, const struct credentials *users, size_t count,
                 bool trusts_sticky, unsigned *links) {
    char name[PATH_MAX];
    const char *rest = strchrnul(walk->rest, '/');
    (void)snprintf(name, sizeof name, "%.*s", (int)(rest - walk->rest), walk->rest);
    struct stat status = {0}, entry = {0};
    int next = openat(walk->folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    bool is_doubtful = next < 0 ? errno != ENOENT : fstat(next, &entry) < 0, goes_on = false;
    is_doubtful |= fstat(walk->folder, &status) < 0 ||
                   (next >= 0 && entry.st_dev != status.st_dev && is_fuse(next));
    for (size_t i = 0; i < count && !walk->user; i++)
        if (is_doubtful || can_swap(&users[i], walk->folder, &status, &entry, trusts_sticky))
            walk->user = &users[i];
    if (!walk->user && S_ISLNK(entry.st_mode)) {
        goes_on = *rest && entry.st_uid == 0 && ++*links <= LINKS_MAX && follow(walk, next, rest);
        walk->user = goes_on ? NULL : users;
    } else if (!walk->user && *rest && next >= 0) {
        go_on(walk, next, rest + strspn(rest, "/"));
        return true;
    }
    (void)close(next);
    return goes_on;
}

void path_walk(int folder, const char *path, const struct credentials *users, size_t count,
               bool trusts_sticky, struct path_walk *ret_walk) {
    ret_walk->folder = -1;
    ret_walk->user = NULL;
    bool fits = strlen(path) < sizeof ret_walk->rest;
    go_on(ret_walk, fits ? openat(folder, ".", O_PATH | O_CLOEXEC) : -1, fits ? path : "");
    for (unsigned links = 0; step(ret_walk, users, count, trusts_sticky, &links);)
        continue;
}
