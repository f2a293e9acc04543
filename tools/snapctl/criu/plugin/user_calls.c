/* While CRIU restores a user's program, it goes to paths that the user chose and can swap for
 * links, and it makes sockets that tell their peers who made them. So its calls for these are
 * replaced.
 *
 * Root's CRIU follows a path as far as no user of the program could have changed it, and makes the
 * call from there as that user. So a server that root started keeps what is in root's folders. An
 * agent's CRIU has the caller's rights throughout, and lacks only its group. */
#include "tools/snapctl/criu/plugin/user_calls.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/openat2.h>
#include <sys/fsuid.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "tools/snapctl/base/path_walk.h"
#include "tools/snapctl/criu/plugin/confine.h"
#include "tools/snapctl/criu/plugin/replace_calls.h"

static struct users *users;
static struct credentials own; /* CRIU's */

/* NULL in CRIU itself, and in a process that is to be root's. */
static const struct credentials *user_of_process(void) {
    if (confinement.restores)
        return &confinement.credentials;
    pid_t pid = getpid();
    for (size_t i = 0; i < users->count; i++)
        if (users->items[i].pid == pid)
            return &users->items[i];
    return NULL;
}

/* The saved user stays root, so the user cannot trace it. Root's CRIU has no capability while it is
 * another user. */
static void become(const struct credentials *whom) {
    int error = errno, was_dumpable = prctl(PR_GET_DUMPABLE);
    if (syscall(SYS_setresuid, -1, own.uid, -1) < 0 ||
        syscall(SYS_setgroups, whom->group_count, whom->groups) < 0 ||
        syscall(SYS_setresgid, -1, whom->gid, -1) < 0 ||
        syscall(SYS_setresuid, -1, whom->uid, -1) < 0)
        _exit(EXIT_FAILURE);
    if (confinement.restores)
        (void)setfsgid(confinement.credentials.gid);
    (void)prctl(PR_SET_DUMPABLE, was_dumpable);
    errno = error;
}

static void end_as(const struct credentials *const *user) {
    if (*user)
        become(&own);
}

static const struct credentials *begin_as(const struct credentials *user) {
    if (user)
        become(user);
    return user;
}

/* Until the end of the block. NULL changes nothing. */
#define AS(user)                                                                                   \
    CLEANUP(end_as) __attribute__((unused)) const struct credentials *as_ = begin_as(user)

static void end_walk(const struct path_walk *walk) {
    int error = errno;
    (void)close(walk->folder);
    errno = error;
}

enum purpose {
    LOOKS,
    CHANGES,
    CHANGES_FOLDER,
};

/* Whether it is the path of a socket that root had bound, or CRIU's for setting aside what is
 * there, or else a folder above it. */
static bool is_roots(int folder, const char *path, enum purpose purpose) {
    char here[PATH_MAX] = "", whole[2 * PATH_MAX];
    if (*path != '/' && (folder != AT_FDCWD || !getcwd(here, sizeof here)))
        return false;
    (void)snprintf(whole, sizeof whole, "%s%s%s", here, *here ? "/" : "", path);
    for (const char *it = (const char *)(users->items + users->count); *it; it += strlen(it) + 1) {
        size_t shared = MIN(strlen(it), strlen(whole));
        if (strncmp(it, whole, shared) == 0 &&
            (it[shared] ? it[shared] == '/' && purpose != CHANGES
                        : !whole[shared] || strcmp(whole + shared, ".criu-sk-ghost") == 0))
            return true;
    }
    return false;
}

/* A socket's name is any that its maker liked, such as one from within a chroot. So root changes
 * nothing for a program but where the dump found that root had bound a socket. */
static void begin_walk(int folder, const char *path, enum purpose purpose,
                       struct path_walk *ret_walk) {
    const struct credentials *user = user_of_process();
    bool is_for_root = users->steps.binds_anywhere || is_roots(folder, path, purpose);
    path_walk(folder, path, users->items, users->count, is_for_root || users->steps.needs_sticky,
              ret_walk);
    if (!ret_walk->user && purpose != LOOKS && !is_for_root)
        ret_walk->user = users->items;
    if (ret_walk->user && user) /* no process gets the rights of another's user */
        ret_walk->user = user;
}

#define WALK(name, folder, path, purpose)                                                          \
    CLEANUP(end_walk) struct path_walk name;                                                       \
    begin_walk(folder, path, purpose, &(name))

/* Until the end of the block, `at` is where to go on from, with the right user. */
#define AT(folder, path, purpose)                                                                  \
    WALK(at, folder, path, purpose);                                                               \
    AS(at.user)

/* `links` are those not to follow. One in /proc would lead to CRIU's own files. Unlike openat(),
 * this call refuses flags that have no effect. */
static int open_without(uint64_t links, int folder, const char *path, int flags, mode_t mode) {
    if (flags & O_PATH)
        flags &= O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    bool makes = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
    struct open_how how = {(unsigned)flags, makes ? mode & ALLPERMS : 0, links};
    return (int)syscall(SYS_openat2, folder, path, &how, sizeof how);
}

/* A working directory takes only the right to enter it. CRIU opens one with no flags, whereas those
 * of a descriptor have O_LARGEFILE. */
static int open_path(int folder, const char *path, int flags, mode_t mode) {
    int fd = open_without(RESOLVE_NO_MAGICLINKS, folder, path, flags, mode);
    if (fd >= 0 || errno != EACCES || flags)
        return fd;
    int named = open_without(RESOLVE_NO_MAGICLINKS, folder, path, O_PATH, 0);
    fd = openat(named, ".", O_PATH);
    (void)close(named);
    return errno = EACCES, fd;
}

static const struct credentials *last_opener;

static int open_as(const struct path_walk *at, int flags, mode_t mode) {
    AS(last_opener = at->user);
    return open_path(at->folder, at->rest, flags, mode);
}

/* CRIU has just opened the file with O_PATH, and a watch takes the right to read. */
static int user_inotify_add_watch(int fd, const char *path, uint32_t mask) {
    AS(last_opener);
    return inotify_add_watch(fd, path, mask);
}

/* Through /proc, CRIU opens again what snapctl has opened, with the flags in the image. */
static bool would_gain_writing(int folder, const char *path, int flags) {
    struct stat link, file;
    return (flags & O_ACCMODE) != O_RDONLY && strncmp(path, "fd/", strlen("fd/")) == 0 &&
           fstatat(folder, path, &link, AT_SYMLINK_NOFOLLOW) == 0 && !(link.st_mode & S_IWUSR) &&
           fstatat(folder, path, &file, 0) == 0 && S_ISREG(file.st_mode);
}

static int user_openat(int folder, const char *path, int flags, mode_t mode) {
    struct statfs system;
    if (fstatfs(folder, &system) == 0 && system.f_type == PROC_SUPER_MAGIC) {
        /* CRIU would clear the login that the copy is to inherit. */
        if (confinement.restores && flags & O_ACCMODE && strcmp(path, "loginuid") == 0)
            return memfd_create(path, MFD_CLOEXEC);
        bool is_users = !confinement.restores && would_gain_writing(folder, path, flags);
        AS(is_users ? user_of_process() ?: users->items : NULL);
        return openat(folder, path, flags, mode);
    }
    if (confinement.restores)
        return open_path(folder, path, flags, mode);
    WALK(at, folder, path, flags & O_CREAT ? CHANGES : LOOKS);
    last_opener = NULL;
    /* A process of root's may have held a file of root's in a user's folder. */
    int fd = at.user && !(flags & O_CREAT) && !user_of_process()
                 ? open_without(RESOLVE_NO_SYMLINKS, at.folder, at.rest, flags, mode)
                 : -1;
    return fd >= 0 ? fd : open_as(&at, flags, mode);
}

/* CRIU's other calls of open() are for files of its own. */
static int user_open(const char *path, int flags, mode_t mode) {
    return flags & (O_CREAT | O_PATH) && strncmp(path, "/proc/", strlen("/proc/")) != 0
               ? user_openat(AT_FDCWD, path, flags, mode)
               : open(path, flags, mode);
}

/* It would go by the real user, and an agent's CRIU cannot enter the caller's folders as that. */
static int user_access(const char *path, int rights) {
    return (int)syscall(SYS_faccessat2, AT_FDCWD, path, rights, AT_EACCESS);
}

static int user_chdir(const char *path) {
    AT(AT_FDCWD, path, LOOKS);
    int fd = open_without(RESOLVE_NO_MAGICLINKS, at.folder, at.rest, O_PATH, 0);
    int result = fd < 0 ? -1 : fchdir(fd);
    if (fd >= 0)
        (void)close(fd);
    return result;
}

static int user_unlinkat(int folder, const char *path, int flags) {
    AT(folder, path, flags & AT_REMOVEDIR ? CHANGES_FOLDER : CHANGES);
    return unlinkat(at.folder, at.rest, flags);
}

static int user_unlink(const char *path) {
    return user_unlinkat(AT_FDCWD, path, 0);
}

static int user_rmdir(const char *path) {
    return user_unlinkat(AT_FDCWD, path, AT_REMOVEDIR);
}

static int user_mkdirat(int folder, const char *path, mode_t mode) {
    AT(folder, path, CHANGES_FOLDER);
    return mkdirat(at.folder, at.rest, mode);
}

static int user_mknod(const char *path, mode_t mode, dev_t device) {
    AT(AT_FDCWD, path, CHANGES);
    return mknodat(at.folder, at.rest, mode, device);
}

/* As glibc before 2.33 has it. */
static int user_xmknod(int version, const char *path, mode_t mode, const dev_t *device) {
    (void)version;
    return user_mknod(path, mode, *device);
}

static int user_symlink(const char *target, const char *path) {
    AT(AT_FDCWD, path, CHANGES);
    return symlinkat(target, at.folder, at.rest);
}

static int user_lutimes(const char *path, const struct timeval times[2]) {
    struct timespec exact[2];
    for (size_t i = 0; i < COUNT_OF(exact); i++)
        TIMEVAL_TO_TIMESPEC(&times[i], &exact[i]);
    AT(AT_FDCWD, path, CHANGES);
    return utimensat(at.folder, at.rest, exact, AT_SYMLINK_NOFOLLOW);
}

static int user_rename(const char *old, const char *new) {
    WALK(from, AT_FDCWD, old, CHANGES);
    WALK(to, AT_FDCWD, new, CHANGES);
    AS(from.user ?: to.user);
    return renameat(from.folder, from.rest, to.folder, to.rest);
}

static int user_linkat(int old_folder, const char *old, int new_folder, const char *new,
                       int flags) {
    WALK(from, old_folder, old, CHANGES);
    WALK(to, new_folder, new, CHANGES);
    AS(from.user ?: to.user);
    return linkat(from.folder, from.rest, to.folder, to.rest, flags);
}

/* Root may have given a socket an owner or a group that its user could not. It does so again only
 * with a socket that is the user's. Returns whether the path leads to one, and sets the result. */
static bool set_up_socket(const struct path_walk *at, uid_t uid, gid_t gid, const mode_t *mode,
                          int *ret_result) {
    static struct stat last; /* whose mode CRIU sets next */
    struct stat status;
    int fd = at->user ? open_as(at, O_PATH | O_NOFOLLOW | O_CLOEXEC, 0) : -1;
    bool is_users = fd >= 0 && fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) &&
                    (status.st_uid == at->user->uid ||
                     (mode && status.st_dev == last.st_dev && status.st_ino == last.st_ino));
    if (is_users) {
        char path[32];
        (void)snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        *ret_result = mode ? chmod(path, *mode) : chown(path, uid, gid);
        last = status;
    }
    if (fd >= 0)
        (void)close(fd);
    return is_users;
}

static int user_fchownat(int folder, const char *path, uid_t uid, gid_t gid, int flags) {
    int result;
    if (!*path)
        return fchownat(folder, path, uid, gid, flags);
    WALK(at, folder, path, CHANGES);
    if (set_up_socket(&at, uid, gid, NULL, &result))
        return result;
    AS(at.user);
    return fchownat(at.folder, at.rest, uid, gid, flags);
}

static int user_fchmodat(int folder, const char *path, mode_t mode, int flags) {
    int result;
    WALK(at, folder, path, CHANGES);
    if (set_up_socket(&at, 0, 0, &mode, &result))
        return result;
    AS(at.user);
    return fchmodat(at.folder, at.rest, mode, flags);
}

/* The user to go to that address as; NULL for root, or if it is no path. */
static const struct credentials *user_of_address(const struct sockaddr_un *address, socklen_t size,
                                                 enum purpose purpose) {
    char path[sizeof address->sun_path + 1] = "";
    if (address->sun_family == AF_UNIX && size > sizeof(sa_family_t))
        memcpy(path, address->sun_path, MIN(size, sizeof *address) - sizeof(sa_family_t));
    if (!*path)
        return NULL;
    WALK(at, AT_FDCWD, path, purpose);
    return at.user;
}

static int user_bind(int fd, const void *address, socklen_t size) {
    AS(user_of_address(address, size, CHANGES));
    return bind(fd, (const struct sockaddr *)address, size);
}

static int user_connect(int fd, const void *address, socklen_t size) {
    bool is_unix = ((const struct sockaddr *)address)->sa_family == AF_UNIX;
    AS(is_unix ? user_of_process() ?: user_of_address(address, size, LOOKS) : NULL);
    return connect(fd, (const struct sockaddr *)address, size);
}

static int user_listen(int fd, int backlog) {
    AS(user_of_process());
    return listen(fd, backlog);
}

static int user_socketpair(int domain, int type, int protocol, int ends[2]) {
    AS(user_of_process());
    return socketpair(domain, type, protocol, ends);
}

/* CRIU would take a terminal from the session that has it. */
static int user_ioctl(int fd, unsigned long request, void *argument) {
    return ioctl(fd, request, request == TIOCSCTTY ? NULL : argument);
}

/* The kernel charges epoll watches, pipes, timers and queued signals to the real user of whoever
 * made them, and a copy could use up root's. CRIU asks this in the copy's first process, before
 * that makes anything. At any other answer it would take root's ids again. */
static uid_t user_getuid(void) {
    if (syscall(SYS_setresuid, own.uid, -1, -1) < 0)
        _exit(EXIT_FAILURE);
    return 0;
}

/* CRIU would pass for a file's owner, to take a lease on it. */
static int user_setfsuid(uid_t wanted) {
    (void)wanted;
    return (int)own.uid;
}

/* Root may take a lease on anyone's file. */
static int user_fcntl(int fd, int command, void *argument) {
    AS(command == F_SETLEASE ? user_of_process() : NULL);
    return fcntl(fd, command, argument);
}

#define CALL(name, is_needed)                                                                      \
    { #name, (void (*)(void))user_##name, is_needed }

static const struct replacement for_all[] = {
    CALL(openat, true),     CALL(connect, true), CALL(listen, true),
    CALL(socketpair, true), CALL(ioctl, true),   CALL(access, true),
};
static const struct replacement for_agent[] = {CALL(getuid, true), CALL(setfsuid, true)};
static const struct replacement for_root[] = {
    CALL(open, true),     CALL(chdir, true),    CALL(unlinkat, true), CALL(unlink, true),
    CALL(rmdir, true),    CALL(mkdirat, true),  CALL(mknod, false),   CALL(xmknod, false),
    CALL(symlink, true),  CALL(lutimes, true),  CALL(rename, true),   CALL(linkat, true),
    CALL(fchownat, true), CALL(fchmodat, true), CALL(bind, true),     CALL(inotify_add_watch, true),
    CALL(fcntl, true),
};

/* CRIU's working directory is the image's folder. */
static bool take_users(void) {
    struct stat status = {0};
    int fd = open(USERS_FILE, O_RDONLY | O_CLOEXEC);
    bool is_read = fd >= 0 && fstat(fd, &status) == 0 && (users = malloc((size_t)status.st_size)) &&
                   read(fd, users, (size_t)status.st_size) == status.st_size;
    (void)close(fd);
    return is_read && unlink(USERS_FILE) == 0;
}

int user_calls_start(void) {
    if (!confinement.restores && !take_users())
        return -1;
    if (!confinement.restores && !users->count) /* root's own, which only looked like a user's */
        return 0;
    int group_count = getgroups(CALLER_GROUPS_MAX, own.groups);
    own.uid = geteuid();
    own.gid = getegid();
    own.group_count = (size_t)group_count;
    return group_count >= 0 && replace_calls(for_all, COUNT_OF(for_all)) &&
                   (confinement.restores ? replace_calls(for_agent, COUNT_OF(for_agent))
                                         : replace_calls(for_root, COUNT_OF(for_root)))
               ? 0
               : -1;
}
