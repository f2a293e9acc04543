#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/process/databases.h"
#include "tools/snapctl/process/files.h"
#include "tools/snapctl/process/files_set_aside.h"
#include "tools/snapctl/process/shared_memory.h"

#define MEMFD_NAME_MAX 249

static enum found look_at(const struct file *file) {
    struct statx now;
    int flags = S_ISLNK(file->mode) ? AT_SYMLINK_NOFOLLOW : 0;
    if (file->deleted || statx(AT_FDCWD, file->path, flags, STATX_BASIC_STATS, &now) < 0)
        return FOUND_NOTHING;
    if ((now.stx_mode & S_IFMT) != (file->mode & S_IFMT))
        return FOUND_OTHER;
    if (!S_ISREG(file->mode) || file->watched ||
        strcmp(file->identity.text, file_identity(&now).text) == 0)
        return FOUND_SAME;
    if (file->grows ? now.stx_size < file->size : now.stx_size != file->size)
        return FOUND_OTHER;
    if (*file->digest)
        return FOUND_UNREAD;
    bool as_old = now.stx_mtime.tv_sec == (int64_t)(file->modified_ns / NS_PER_S);
    return as_old || file->grows ? FOUND_SAME : FOUND_OTHER;
}

static void look_at_all(const struct files *files) {
    AUTO_FREE struct digest_job *jobs = allocate(files->count, sizeof *jobs);
    AUTO_FREE char(*digests)[DIGEST_SIZE] = allocate(files->count, sizeof *digests);
    for (size_t i = 0; i < files->count; i++) {
        struct file *file = &files->items[i];
        if ((file->found = look_at(file)) == FOUND_UNREAD)
            jobs[i] = (struct digest_job){file->path, file->size, .digest = digests[i]};
    }
    file_digests_take(jobs, files->count);
    for (size_t i = 0; i < files->count; i++) {
        struct file *file = &files->items[i];
        if (file->found == FOUND_UNREAD)
            file->found = strcmp(file->digest, digests[i]) == 0 ? FOUND_SAME : FOUND_OTHER;
    }
}

/* Whether it is part of the processes' own state, and means nothing without the rest. LMDB's is
 * not, and is locked. */
static bool is_shared_memory(const struct file *file, const struct locks *locks) {
    return file->shared && (path_is_under(file->path, SHARED_MEMORY_FOLDER) ||
                            (file->temporary && !locks_find(locks, file->path)));
}

static bool is_locked_exclusively(const struct locks *locks, const char *path) {
    const struct lock *lock = locks_find(locks, path);
    return lock && lock->exclusive;
}

/* It says no more than who has the lock. */
static bool is_pid_file(const char *path, const struct locks *locks) {
    return is_locked_exclusively(locks, path) &&
           (fnmatch("*[./]pid", path, 0) == 0 || fnmatch("*[./]lock", path, 0) == 0);
}

/* LevelDB, RocksDB and their kin lock this file, and keep a database in all the others. */
static bool is_in_database_folder(const struct file *file, const struct locks *locks) {
    AUTO_FREE char *path =
        text_format("%.*s/LOCK", (int)(strrchr(file->path, '/') - file->path), file->path);
    return is_locked_exclusively(locks, path) && access(path, F_OK) == 0;
}

/* What earlier instances of a server have written stays, as if another process had written it. */
static int check_written(struct file *file, const struct locks *locks, bool is_new_instance) {
    struct stat now;
    bool is_there = stat(file->path, &now) == 0 && S_ISREG(now.st_mode);
    if (is_there && file->found == FOUND_SAME && (uint64_t)now.st_size == file->size)
        return 0;
    bool keeps = is_new_instance && is_there && !is_shared_memory(file, locks) &&
                 !is_pid_file(file->path, locks);
    if (is_in_database_folder(file, locks) ||
        (keeps && (is_locked_exclusively(locks, file->path) ||
                   (file->shared && (uint64_t)now.st_size < file->size))))
        return fail(
            OUTCOME_REFUSED,
            "%s has been written since the dump, and the process had it to itself, so a "
            "copy would damage it; start the program cold, and dump it before it opens that",
            file->path);
    if (keeps)
        file->found = FOUND_SAME;
    return 0;
}

static bool blocks_restore(const struct file *file) {
    if (file->found == FOUND_SAME || !file->held)
        return false;
    return !file->travels || (file->found == FOUND_OTHER && !*file->key.text && !file->grows);
}

static bool is_written(const struct file *file) {
    return file->writable && S_ISREG(file->mode) && !file->deleted;
}

/* Memory will do for one that the copy only reads. */
static bool can_do_without_path(const struct file *file) {
    return *file->key.text && !file->writable;
}

/* If its folder is gone too, this is another host, or a volume is not mounted. */
static bool was_moved_away(const struct file *file) {
    AUTO_FREE char *folder = must(strdup(file->path));
    return file->found == FOUND_NOTHING && access(dirname(folder), F_OK) == 0;
}

static int check_file(const struct files *files, struct file *file, bool is_new_instance) {
    if (file->spare && !was_moved_away(file))
        file->travels = false;
    if (is_written(file) || (file->travels && !file->deleted && file->found == FOUND_NOTHING &&
                             !can_do_without_path(file)))
        TRY(path_check_writable(file->path));
    if (file->journal)
        return database_check(files, file, is_new_instance);
    if (is_written(file))
        TRY(check_written(file, &files->locks, is_new_instance));
    if (!blocks_restore(file))
        return 0;
    return fail(OUTCOME_REFUSED, "the process had %s %s, which %s", file->path,
                file->watched ? "under an inotify watch" : "open",
                file->found == FOUND_NOTHING ? "is missing" : "has changed");
}

int files_check(const json_t *metadata, bool is_new_instance, struct files *files,
                struct causes *causes) {
    TRY(files_read(metadata, files));
    locks_check(&files->locks, causes);
    look_at_all(files);
    databases_find_journals(files);
    bool lacks_files = false;
    for (struct file *file = files->items; file < files_end(files); file++) {
        if (file->of_database && !file->journal)
            continue;
        int result = check_file(files, file, is_new_instance);
        if (result < 0 && !file->journal && blocks_restore(file) && !lacks_files) {
            result = fail(-result, "%s; put back what it had, or dump it again with --include",
                          failure_text());
            lacks_files = true;
        }
        causes_add(causes, result);
    }
    return 0;
}

/* It appears whole or not at all. */
static int make_file(struct snapshot *snapshot, const struct file *file) {
    AUTO_PARENT struct parent parent = parent_open(file->owner, file->path);
    AUTO_FREE char *draft = text_format("%s/.gpusnap-XXXXXX", descriptor_path(parent.fd).text);
    AUTO_CLOSE int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return fail_errno(errno, "cannot put back %s", file->path);
    int result = file_fill(snapshot, file, fd);
    permissions_apply(file->owner, fd);
    if (result == 0 && renameat2(AT_FDCWD, draft, parent.fd, parent.name, RENAME_NOREPLACE) < 0 &&
        linkat(AT_FDCWD, draft, parent.fd, parent.name, 0) < 0) /* NFS has no such rename */
        result = fail_errno(errno, "cannot put back %s", file->path);
    (void)unlink(draft);
    return result;
}

static int make(struct snapshot *snapshot, const struct file *file) {
    if (S_ISREG(file->mode))
        return make_file(snapshot, file);
    return make_node(file->owner, file->path, file->mode, file->link) < 0
               ? fail_errno(errno, "cannot put back %s", file->path)
               : 0;
}

/* Clears the way for a file that the copy must have as it was. */
static int clear(const struct file *file, bool is_new_instance) {
    if (!is_new_instance || !file->shared || !path_is_under(file->path, SHARED_MEMORY_FOLDER))
        return set_aside_file(file->owner, file->path);
    AS_OWNER_OF(file->owner);
    return unlink(file->path); /* which only the last instance had any use for */
}

enum remedy {
    REMEDY_NONE,
    REMEDY_MAKE,
    REMEDY_REPLACE,
    REMEDY_LEAVE, /* it is unfit, and the copy does without or gets a stand-in */
};

static enum remedy remedy_for(const struct file *file) {
    if (!file->travels || file->deleted)
        return REMEDY_NONE;
    bool is_own = is_written(file) && !file->of_database;
    if (is_own && path_is_being_written(file->owner, file->path))
        return REMEDY_LEAVE; /* two processes must not take one file for their own */
    if (file->found == FOUND_OTHER)
        return is_own ? REMEDY_REPLACE : REMEDY_LEAVE;
    return file->found == FOUND_NOTHING ? REMEDY_MAKE : REMEDY_NONE;
}

/* Sets `found` to what the copy can use at the path. */
static int put_back(struct snapshot *snapshot, struct file *file, bool is_new_instance) {
    enum remedy remedy = remedy_for(file);
    if (remedy == REMEDY_NONE)
        return 0;
    if (remedy == REMEDY_LEAVE || (remedy == REMEDY_REPLACE && clear(file, is_new_instance) != 0)) {
        file->found = FOUND_OTHER;
        if (!file->held)
            print_warning("%s has changed since the dump, and is left as it is", file->path);
        return 0;
    }
    int result = make(snapshot, file);
    file->found = result == 0 ? FOUND_SAME : FOUND_NOTHING;
    return can_do_without_path(file) && result != -OUTCOME_DAMAGED ? 0 : result;
}

static bool has_its_size(const struct file *file) {
    struct stat now;
    return stat(file->path, &now) == 0 && (uint64_t)now.st_size == file->size;
}

/* databases.c may change a database, and descriptors.c cuts back or copies a file for output. */
static bool is_in_place(const struct file *file, const struct locks *locks) {
    if (file->deleted || (file->found == FOUND_NOTHING && is_shared_memory(file, locks)))
        return true;
    if (file->journal || remedy_for(file) != REMEDY_NONE)
        return false;
    return !is_written(file) ||
           (has_its_size(file) && !path_is_being_written(file->owner, file->path));
}

bool files_are_in_place(const struct files *files) {
    for (const struct file *file = files->items; file < files_end(files); file++)
        if (!is_in_place(file, &files->locks))
            return false;
    return true;
}

int files_put_back(struct snapshot *snapshot, struct files *files, bool is_new_instance) {
    for (struct file *file = files->items; file < files_end(files); file++) {
        if (file->found != FOUND_NOTHING && path_is_under(file->path, SHARED_MEMORY_FOLDER) &&
            look_at(file) == FOUND_NOTHING)
            file->found = FOUND_NOTHING; /* as the copy has a folder of its own there */
        if (file->journal)
            TRY(database_restore(snapshot, files, file));
    }
    for (struct file *file = files->items; file < files_end(files); file++)
        TRY(put_back(snapshot, file, is_new_instance));
    return 0;
}

/* The kernel calls a file from O_TMPFILE "#INODE". The program may yet give that a name, which it
 * can only on the same file system. */
static int open_nameless(const struct file *file) {
    size_t length = strlen(file->path);
    AUTO_FREE char *folder = must(strdup(file->path));
    int fd = -1;
    if (file->writable && strrchr(file->path, '/')[1] == '#') {
        AS_OWNER_OF(file->owner);
        fd = open(dirname(folder), O_TMPFILE | O_RDWR | O_CLOEXEC, file->mode & ACCESSPERMS);
        permissions_apply(file->owner, fd);
    }
    if (fd < 0) {
        fd = memfd_create(file->path + length - MIN(length, MEMFD_NAME_MAX), MFD_CLOEXEC);
        permissions_apply(file->owner, fd);
    }
    return fd;
}

/* A worker that the copy starts maps shared memory by its name, and must get the copy's own. */
static void mount_in_place(const struct file *file, int *fd) {
    /* A user may cover only what it could write. */
    AUTO_CLOSE int place = owner_open(file->owner, file->path, O_RDWR | O_NOFOLLOW | O_NONBLOCK);
    struct stat status;
    if (fstat(place, &status) < 0 || !S_ISREG(status.st_mode) ||
        mount(descriptor_path(*fd).text, descriptor_path(place).text, NULL, MS_BIND, NULL) < 0)
        return;
    int named = owner_open(file->owner, file->path, O_RDWR);
    if (named >= 0) {
        close_pointed(fd);
        *fd = named;
    }
}

/* What the copy writes to it must outlast the copy, unless the original's would not have. */
static int open_stand_in(struct snapshot *snapshot, const struct file *file, int *ret_fd) {
    *ret_fd = is_written(file) ? set_aside_open_copy(file->owner, file->path) : open_nameless(file);
    if (*ret_fd < 0)
        return fail_errno(errno, "cannot make a stand-in for %s", file->path);
    TRY(file_fill(snapshot, file, *ret_fd));
    if (is_written(file) && file->shared)
        mount_in_place(file, ret_fd);
    return 0;
}

static int open_for_copy(struct snapshot *snapshot, const struct file *file, int *ret_fd) {
    int flags = (file->writable ? O_RDWR : O_RDONLY) | O_NONBLOCK;
    *ret_fd = file->found == FOUND_SAME ? owner_open(file->owner, file->path, flags) : -1;
    if (*ret_fd < 0 && (!file->travels || file->of_database))
        return fail(OUTCOME_REFUSED, "the process's user cannot open %s: %s", file->path,
                    strerror(errno));
    return *ret_fd < 0 ? open_stand_in(snapshot, file, ret_fd) : 0;
}

int files_restore(struct snapshot *snapshot, const struct files *files, struct rpc_session *session,
                  int image_folder) {
    AUTO_JSON json_t *ends = json_object();
    for (const struct file *file = files->items; file < files_end(files); file++) {
        if (!*file->key.text)
            continue;
        AUTO_CLOSE int fd = -1;
        struct stat now;
        TRY(open_for_copy(snapshot, file, &fd));
        if (fstat(fd, &now) == 0 && (uint64_t)now.st_size != file->size)
            json_put(ends, file->key.text, json_count((uint64_t)now.st_size));
        TRY(rpc_inherit(session, file->key.text, fd));
    }
    return image_edit_file_ends(image_folder, ends);
}
