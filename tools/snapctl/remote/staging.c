#include "tools/snapctl/remote/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/chunk.h"
#include "common/settings/settings.h"
#include "common/store/files.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"

#define PASSING_PREFIX "gpusnap-transfer-"
#define PULL_PREFIX "gpusnap-pull-"
#define PUSH_PREFIX "gpusnap-push-"
#define PASSING_TEMPLATE PASSING_PREFIX "XXXXXX"
#define LOCK_NAME "lock" /* NFS locks only a writable file */
#define PUSHES_MAX 4096
#define LASTING_AGE_S (7 * 24 * 3600)

static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
static atomic_int caught;
static unsigned open_count;

static void note_signal(int number) {
    caught = number;
}

/* A second signal finds the default action again, and one that is ignored stays so. */
static void handle_endings(void (*handler)(int)) {
    struct sigaction wanted = {.sa_handler = handler, .sa_flags = SA_RESETHAND | SA_RESTART}, old;
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (sigaction(endings[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            (void)sigaction(endings[i], &wanted, NULL);
}

int staging_check_interruption(void) {
    return caught ? fail(OUTCOME_FAILED, "interrupted; run it again to go on") : 0;
}

/* Returns 0 or an errno; ENOENT if the folder was deleted before the lock was had. */
static int lock_folder(int folder, int flags, int *ret_lock) {
    struct stat held, named;
    *ret_lock = openat(folder, LOCK_NAME, flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (*ret_lock < 0 || flock(*ret_lock, LOCK_EX | LOCK_NB) < 0 || fstat(*ret_lock, &held) < 0 ||
        fstatat(folder, LOCK_NAME, &named, 0) < 0)
        return errno;
    return held.st_ino == named.st_ino ? 0 : ENOENT;
}

static int remove_unless_lock(void *folder, const char *name) {
    if (strcmp(name, LOCK_NAME) != 0)
        folder_remove(*(int *)folder, name);
    return 0;
}

/* The lock goes last, since whoever comes after that may keep the folder. */
static void remove_locked(int parent, const char *name, int folder, int *lock) {
    KEEPING_FAILURE((void)folder_each(folder, remove_unless_lock, &folder));
    (void)unlinkat(folder, LOCK_NAME, 0);
    close_pointed(lock);
    (void)unlinkat(parent, name, AT_REMOVEDIR);
}

static bool is_numbered(const char *name, const char *prefix) {
    uint64_t id;
    return text_starts_with(name, prefix) && file_name_parse(name + strlen(prefix), "", &id);
}

/* People may give a folder such a name too. Ours has a lock in it, or else nothing. */
static int remove_if_abandoned(void *parent, const char *name) {
    bool lasts = is_numbered(name, PULL_PREFIX) || is_numbered(name, PUSH_PREFIX);
    if (!lasts &&
        (!text_starts_with(name, PASSING_PREFIX) || strlen(name) != strlen(PASSING_TEMPLATE)))
        return 0;
    struct stat status;
    AUTO_CLOSE int folder = folder_open_nofollow(*(int *)parent, name), lock = -1;
    if (folder < 0 || fstat(folder, &status) < 0 || status.st_uid != geteuid() ||
        (lasts && status.st_mtime + LASTING_AGE_S >= time(NULL)))
        return 0;
    int error = lock_folder(folder, 0, &lock);
    if (!error)
        remove_locked(*(int *)parent, name, folder, &lock);
    else if (error == ENOENT)
        (void)unlinkat(*(int *)parent, name, AT_REMOVEDIR);
    return 0;
}

void staging_sweep(const char *path) {
    AUTO_CLOSE int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    (void)folder_each(folder, remove_if_abandoned, &folder);
}

/* Takes the folder at its path, which it may have to make. Returns 0 or an errno. */
static int claim(struct staging *staging) {
    if (mkdir(staging->path, 0700) < 0 && errno != EEXIST)
        return errno;
    staging->fd = folder_open_nofollow(AT_FDCWD, staging->path);
    int error = staging->fd < 0 ? errno : lock_folder(staging->fd, O_CREAT, &staging->lock);
    if (error && error != ENOSYS && error != EOPNOTSUPP && error != ENOLCK) {
        close_pointed(&staging->lock);
        close_pointed(&staging->fd);
        return error;
    }
    if (!open_count++)
        handle_endings(note_signal);
    return 0;
}

static bool can_stage_in(const char *folder) {
    struct stat status;
    return folder && stat(folder, &status) == 0 && status.st_uid == geteuid() &&
           access(folder, W_OK) == 0;
}

int staging_open(struct staging *staging, const char *store_path) {
    char temporary[PATH_MAX];
    const char *parent = store_path;
    if (!can_stage_in(parent)) {
        TRY(parse_path(setting_get("TMPDIR") ? setting_get("TMPDIR") : "/var/tmp", temporary));
        parent = temporary;
    }
    staging_sweep(parent);
    int error;
    do { /* until it is locked, another transfer may take it for abandoned */
        free(staging->path);
        staging->path = text_format("%s/" PASSING_TEMPLATE, parent);
        if (!mkdtemp(staging->path))
            return fail_errno(errno, "cannot make a folder in %s", parent);
        error = claim(staging);
    } while (error == ENOENT || error == EWOULDBLOCK);
    return error ? fail_errno(error, "cannot use the folder %s", staging->path) : 0;
}

int staging_open_for_pull(struct staging *staging, const char *store_path, const char *id,
                          uint64_t timeout_ms) {
    staging->path = text_format("%s/" PULL_PREFIX "%s", store_path, id);
    for (uint64_t start_ns = monotonic_ns();; sleep_ns(20 * NS_PER_MS)) {
        int error = claim(staging);
        bool is_late = (monotonic_ns() - start_ns) / NS_PER_MS >= timeout_ms;
        if (error == EWOULDBLOCK && is_late)
            return fail(OUTCOME_RETRY, "timed out waiting for another pull of snapshot %s", id);
        if (error != EWOULDBLOCK && (error != ENOENT || access(store_path, F_OK) < 0))
            return error ? fail_errno(error, "cannot use the folder %s", staging->path) : 0;
        TRY(staging_check_interruption());
        progress_show_wait("Waiting for another pull");
    }
}

int staging_open_for_push(struct staging *staging, const char *remote_path) {
    char host[HOST_NAME_MAX + 1] = ""; /* locks do not reach other hosts on every file system */
    (void)gethostname(host, sizeof host - 1);
    int error = -folder_make(AT_FDCWD, remote_path);
    staging_sweep(remote_path);
    for (unsigned slot = 0; !error && staging->fd < 0; slot++) {
        AUTO_FREE char *owner = text_format("%s %u %u", host, geteuid(), slot);
        free(staging->path);
        staging->path = text_format("%s/" PUSH_PREFIX "%s", remote_path,
                                    file_name(hash_of(owner, strlen(owner)).low, "").text);
        error = claim(staging);
        if ((error == EWOULDBLOCK || error == ENOENT) && slot < PUSHES_MAX)
            error = 0;
    }
    return error ? fail_errno(error, "cannot write to %s", remote_path) : 0;
}

void staging_close(struct staging *staging) {
    bool was_open = staging->fd >= 0;
    if (was_open && !staging->lasts)
        remove_locked(AT_FDCWD, staging->path, staging->fd, &staging->lock);
    close_pointed(&staging->lock);
    close_pointed(&staging->fd);
    free(TAKE(staging->path));
    progress_clear();
    if (!was_open || --open_count)
        return;
    handle_endings(SIG_DFL);
    if (caught)
        (void)raise(caught);
}

int staging_create(const struct staging *staging, const char *name, int *ret_fd) {
    AUTO_FREE char *folder = must(strndup(name, strcspn(name, "/")));
    if (strchr(name, '/'))
        (void)mkdirat(staging->fd, folder, 0700);
    *ret_fd = openat(staging->fd, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return *ret_fd < 0 ? fail_errno(errno, "cannot write to %s", staging->path) : 0;
}

int staging_write(const struct staging *staging, const char *name, const void *data, size_t size) {
    int fd;
    TRY(staging_create(staging, name, &fd));
    int error = -file_write(fd, data, size, 0);
    if (close(fd) < 0 && !error)
        error = errno;
    return error ? fail_errno(error, "cannot write %s to %s", size_text(size).text, staging->path)
                 : 0;
}
