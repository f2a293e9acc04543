#include "tools/snapctl/base/permissions.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/openat2.h>
#include <sys/fsuid.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"

#define USUAL_FOLDER_MODE 0755

struct permissions {
    int mode;
    json_int_t user, group;
};

static json_t *permissions_json(const struct statx *status) {
    return json_pack("[iII]", status->stx_mode & ALLPERMS, (json_int_t)status->stx_uid,
                     (json_int_t)status->stx_gid);
}

static bool leads_to(const char *path, int flags, const struct statx *file) {
    struct statx found;
    return statx(AT_FDCWD, path, flags, STATX_INO, &found) == 0 && found.stx_ino == file->stx_ino &&
           found.stx_dev_major == file->stx_dev_major && found.stx_dev_minor == file->stx_dev_minor;
}

/* In mounts of its own, a user can give its file any path. Root must not then make it there. */
void permissions_describe(const struct process *process, const char *path, const struct statx *file,
                          json_t *entry) {
    json_t *steps = json_array();
    bool is_true =
        process->uid == 0 || leads_to(process_path(process->pid, "root%s", path).text,
                                      S_ISLNK(file->stx_mode) ? AT_SYMLINK_NOFOLLOW : 0, file);
    for (const char *slash = path; (slash = strchr(slash, '/')); slash++) {
        struct statx folder;
        struct process_path inside =
            process_path(process->pid, "root%.*s/", (int)(slash - path), path);
        bool is_there = is_true && statx(AT_FDCWD, inside.text, 0, STATX_BASIC_STATS, &folder) == 0;
        json_add(steps, is_there ? permissions_json(&folder) : json_null());
    }
    json_add(steps, permissions_json(file));
    json_put(entry, "permissions", steps);
}

/* The root folder is at depth 0. What was not recorded gets `mode`, and keeps its owner. */
static struct permissions at_depth(const json_t *entry, size_t depth, int mode) {
    struct permissions found = {mode, -1, -1};
    (void)json_unpack(json_array_get(json_object_get(entry, "permissions"), depth), "[iII]",
                      &found.mode, &found.user, &found.group);
    return found;
}

static struct permissions own(const json_t *entry) {
    return at_depth(entry, json_array_size(json_object_get(entry, "permissions")) - 1,
                    (int)(json_number(entry, "mode") & ACCESSPERMS));
}

/* Only root may give a file away. It does so only with what this thread has made, which another
 * process of the user's could have swapped meanwhile. That could have written to it too, so it
 * must not then run as anyone else. */
static void apply(struct permissions wanted, int fd) {
    struct stat made;
    if (fd < 0 || fstat(fd, &made) < 0 || made.st_uid != (uid_t)setfsuid((uid_t)-1))
        return;
    if (S_ISREG(made.st_mode) && made.st_uid != 0 &&
        (wanted.user != made.st_uid || wanted.group != made.st_gid))
        wanted.mode &= ~(S_ISUID | S_ISGID);
    (void)setfsuid(geteuid());
    if (fchownat(fd, "", (uid_t)wanted.user, (gid_t)wanted.group, AT_EMPTY_PATH) < 0) {
        wanted.mode &= ~(S_ISUID | S_ISGID);
        (void)setfsuid(made.st_uid); /* as NFS may squash root */
    }
    if (!S_ISLNK(made.st_mode))
        (void)chmod(descriptor_path(fd).text, (mode_t)wanted.mode);
    (void)setfsuid(made.st_uid);
}

void permissions_apply(const json_t *entry, int fd) {
    apply(own(entry), fd);
}

/* Where the user cannot write, root may, but only in the very folder that was recorded. */
static int open_as_root(const char *folder, struct permissions recorded) {
    struct open_how how = {.flags = O_PATH | O_DIRECTORY | O_CLOEXEC,
                           .resolve = RESOLVE_NO_SYMLINKS};
    int fd = (int)syscall(SYS_openat2, AT_FDCWD, folder, &how, sizeof how);
    struct stat status;
    if (fstat(fd, &status) < 0 || status.st_uid != recorded.user)
        close_pointed(&fd);
    return fd;
}

static struct parent enter(const json_t *entry, const char *path, const char *name, size_t depth) {
    AUTO_FREE char *folder = must(strndup(path, (size_t)(name - path)));
    AUTO_CLOSE int as_root = open_as_root(folder, at_depth(entry, depth, 0));
    struct parent parent = {.name = name, .groups = owner_begin(entry)};
    parent.fd = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (as_root >= 0 && faccessat(parent.fd, ".", W_OK | X_OK, AT_EACCESS) < 0) {
        parent_close(&parent);
        parent = (struct parent){.fd = as_root, .name = name};
        as_root = -1;
    }
    return parent;
}

void parent_close(struct parent *parent) {
    close_pointed(&parent->fd);
    owner_end(&parent->groups);
}

static int make_in(const struct parent *parent, const char *name, mode_t type, const char *link,
                   struct permissions wanted) {
    if ((link            ? symlinkat(link, parent->fd, name)
         : S_ISDIR(type) ? mkdirat(parent->fd, name, S_IRWXU)
                         : mkfifoat(parent->fd, name, 0)) < 0)
        return errno == EEXIST ? 0 : -1;
    AUTO_CLOSE int fd = openat(parent->fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    struct stat made;
    if (fstat(fd, &made) == 0 && (made.st_mode & S_IFMT) == (type & S_IFMT))
        apply(wanted, fd);
    return 0;
}

struct parent parent_open(const json_t *entry, const char *path) {
    const char *name = path + (*path == '/');
    size_t depth = 0;
    for (const char *slash; (slash = strchr(name, '/')); name = slash + 1, depth++) {
        AUTO_FREE char *step = must(strndup(path, (size_t)(slash - path)));
        if (access(step, F_OK) == 0)
            continue;
        AUTO_PARENT struct parent parent = enter(entry, path, name, depth);
        (void)make_in(&parent, step + (name - path), S_IFDIR, NULL,
                      at_depth(entry, depth + 1, USUAL_FOLDER_MODE));
    }
    return enter(entry, path, name, depth);
}

int path_check_writable(const char *path) {
    AUTO_FREE char *copy = must(strdup(path));
    char *nearest = copy;
    struct stat status = {0};
    struct statvfs system = {0};
    bool is_there = true;
    for (; stat(nearest, &status) < 0 && strlen(nearest) > 1; is_there = false)
        nearest = dirname(nearest);
    (void)statvfs(nearest, &system);
    const char *problem = system.f_flag & ST_RDONLY             ? "is read-only"
                          : S_ISDIR(status.st_mode) != is_there ? NULL
                          : is_there                            ? "is a folder"
                                                                : "is not a folder";
    return problem ? fail(OUTCOME_REFUSED, "a copy needs to write %s, and here %s %s", path,
                          is_there ? "that" : nearest, problem)
                   : 0;
}

int make_node(const json_t *entry, const char *path, mode_t type, const char *link) {
    AUTO_PARENT struct parent parent = parent_open(entry, path);
    return make_in(&parent, parent.name, type, link, own(entry));
}

int open_or_make(const json_t *entry, const char *path, int flags) {
    int fd = owner_open(entry, path, flags);
    if (fd >= 0 || errno != ENOENT)
        return fd;
    AUTO_PARENT struct parent parent = parent_open(entry, path);
    fd = openat(parent.fd, parent.name, flags | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    permissions_apply(entry, fd);
    return fd;
}
