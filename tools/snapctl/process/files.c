#include "tools/snapctl/process/files.h"

#include <errno.h>
#include <fts.h>
#include <libgen.h>
#include <linux/openat2.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/descriptors.h"
#include "tools/snapctl/process/file_digest.h"
#include "tools/snapctl/process/files_set_aside.h"
#include "tools/snapctl/snapshot/metadata.h"

/* A larger one is a data set. It stays where it is, and goes by its size and time. */
#define FILE_SIZE_MAX (8 * GIB)

enum finding {
    FOUND_NOTHING,
    FOUND_OTHER,
    FOUND_SAME,
    FOUND_UNREAD, /* only its contents can tell */
};

/* One file, with all that the tree does with it. */
struct file {
    char *path, *link; /* the latter is a symbolic link's target */
    uint64_t size, modified_ns;
    mode_t mode;
    json_t *owner; /* for as_user.h */
    int held, travels, deleted, writable, shared;
    int grows;                /* it is only written, and is opened again by its path */
    struct identity identity; /* empty if it is shared */
    struct external_key key;  /* empty if CRIU opens it by itself */
    char digest[DIGEST_SIZE]; /* empty if it was not hashed */
    struct blob content;      /* if has_content() */

    /* The rest is not stored. A dump uses all but the last. */
    char *source; /* in /proc */
    struct statx status;
    const struct process *process;
    bool external; /* CRIU is not to open it by its path */
    enum finding found;
};

static bool has_content(const struct file *file) {
    return file->travels && S_ISREG(file->mode);
}

static json_t *flag_json(bool flag) {
    return flag ? json_true() : NULL;
}

static const char *unless_empty(const char *text) {
    return *text ? text : NULL;
}

static json_t *file_to_json(const struct file *file) {
    json_t *json = must(json_pack(
        "{so sI si sI so* so* so* so* so* so* ss* ss* ss* so* so*}", "path", path_json(file->path),
        "size", file->size, "mode", file->mode, "modified_ns", file->modified_ns, "held",
        flag_json(file->held), "travels", flag_json(file->travels), "deleted",
        flag_json(file->deleted), "writable", flag_json(file->writable), "shared",
        flag_json(file->shared), "grows", flag_json(file->grows), "identity",
        unless_empty(file->identity.text), "key", unless_empty(file->key.text), "digest",
        unless_empty(file->digest), "link", file->link ? path_json(file->link) : NULL, "content",
        has_content(file) ? blob_json(&file->content) : NULL));
    (void)json_object_update(json, file->owner);
    return json;
}

static int file_from_json(json_t *json, struct file *file) {
    json_t *path, *link = NULL, *content = NULL;
    const char *identity = "", *key = "", *digest = "";
    TRY(metadata_unpack(json, "a file", "{so sI si sI s?b s?b s?b s?b s?b s?b s?s s?s s?s s?o s?o}",
                        "path", &path, "size", &file->size, "mode", &file->mode, "modified_ns",
                        &file->modified_ns, "held", &file->held, "travels", &file->travels,
                        "deleted", &file->deleted, "writable", &file->writable, "shared",
                        &file->shared, "grows", &file->grows, "identity", &identity, "key", &key,
                        "digest", &digest, "link", &link, "content", &content));
    file->owner = json_incref(json);
    file->link = path_from_json(link);
    COPY_TEXT(file->identity.text, identity);
    COPY_TEXT(file->key.text, key);
    COPY_TEXT(file->digest, digest);
    if (!(file->path = path_from_json(path)))
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata misnames a file");
    return has_content(file) ? blob_from_json(content, &file->content) : 0;
}

static int read_files(const json_t *metadata, struct files *files) {
    const json_t *section = json_object_get(metadata, "files");
    files->items = allocate(json_array_size(section), sizeof *files->items);
    for (size_t i = 0; i < json_array_size(section); i++)
        TRY(file_from_json(json_array_get(section, i), &files->items[files->count++]));
    return 0;
}

void files_free(struct files *files) {
    for (struct file *file = files->items; file < files->items + files->count; file++) {
        free(file->path);
        free(file->link);
        free(file->source);
        json_decref(file->owner);
    }
    free(files->items);
}

static bool is_under(const char *path, const char *folder) {
    size_t length = strlen(folder);
    while (length && folder[length - 1] == '/')
        length--;
    return length && strncmp(path, folder, length) == 0 && (!path[length] || path[length] == '/');
}

/* The folders that its environment names for caches and temporary files. */
static json_t *read_cache_folders(pid_t pid) {
    json_t *folders = json_array();
    AUTO_FCLOSE FILE *file = process_open(pid, "environ");
    AUTO_FREE char *entry = NULL;
    for (size_t capacity = 0; file && getdelim(&entry, &capacity, '\0', file) > 0;) {
        char *value = entry;
        const char *name = strsep(&value, "=");
        if (value && *value == '/' &&
            (strstr(name, "CACHE") || strcmp(name, "TMPDIR") == 0 ||
             strcmp(name, "TORCH_EXTENSIONS_DIR") == 0))
            json_add(folders, json_string(value));
    }
    return folders;
}

static bool is_temporary(const char *path, const json_t *cache_folders) {
    static const char *const folders[] = {"/tmp", "/var/tmp", "/dev/shm", "/var/cache", "/run"};
    static const char *const names[] = {"/.cache/", "/.triton/", "/.nv/", "/.cupy/"};
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        found |= is_under(path, folders[i]);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        found |= strstr(path, names[i]) != NULL;
    for (size_t i = 0; i < json_array_size(cache_folders); i++)
        found |= is_under(path, json_string_value(json_array_get(cache_folders, i)));
    return found;
}

/* `names` has the index of each file, by key and by path. */
static struct file *find_file(const struct files *files, const json_t *names, const char *name) {
    return json_object_get(names, name) ? &files->items[json_number(names, name)] : NULL;
}

static void name_file(const struct files *files, json_t *names, const char *name,
                      const struct file *file) {
    (void)json_object_set_new_nocheck(names, name, json_integer(file - files->items));
}

static struct file *add_file(struct files *files, const char *path, const char *source,
                             const struct statx *status, const struct process *process) {
    if (array_reserve(&files->items, &files->capacity, files->count + 1, sizeof *files->items) < 0)
        must(NULL);
    files->items[files->count] = (struct file){.path = must(strdup(path)),
                                               .source = must(strdup(source)),
                                               .status = *status,
                                               .size = status->stx_size,
                                               .mode = status->stx_mode,
                                               .process = process};
    return &files->items[files->count++];
}

/* sem_open() makes its file under one name, maps it, and then gives it another. */
static void find_other_name(struct file *file) {
    AUTO_FREE char *old = must(strdup(file->path));
    const char *parent = dirname(old);
    AUTO_LISTING struct listing folder =
        listing_read(AT_FDCWD, process_path(file->process->pid, "root%s", parent).text);
    for (int i = 0; file->deleted && i < folder.count; i++) {
        if (folder.entries[i]->d_ino == file->status.stx_ino) {
            free(file->path);
            file->path = text_format("%s/%s", parent, folder.entries[i]->d_name);
            file->deleted = false;
        }
    }
}

static void add_file_ref(struct files *files, json_t *names, const struct file_ref *ref) {
    struct external_key key = file_ref_key(ref);
    AUTO_FREE char *name =
        text_format("%s%x:%x", key.text, ref->status.stx_dev_major, ref->status.stx_dev_minor);
    struct file *file = find_file(files, names, name);
    if (!file) {
        file = add_file(files, ref->target, ref->link, &ref->status, ref->process);
        file->held = true;
        file->key = key;
        file->deleted = ref->deleted;
        file->grows = !ref->deleted;
        if (file->deleted && file->status.stx_nlink)
            find_other_name(file);
        name_file(files, names, name, file);
        if (!file->deleted)
            name_file(files, names, file->path, file);
    }
    file->writable |= ref->writable;
    file->shared |= ref->shared;
    file->grows &= descriptors_reopens(ref);
    /* CRIU would open it as root, wherever the user's links then lead. */
    file->external |= ref->foreign || ref->process->uid != 0;
    file->travels |= ref->deleted; /* CRIU is told that it is external, whatever its size */
}

int files_check_includes(pid_t root, const struct dump_options *options) {
    for (size_t i = 0; i < options->include_count; i++)
        if (access(process_path(root, "root%s", options->includes[i]).text, F_OK) < 0)
            return fail(OUTCOME_USAGE, "--include: %s: %s", options->includes[i], strerror(errno));
    return 0;
}

static int add_included(struct files *files, json_t *names, const struct process *root,
                        const char *include) {
    AUTO_JSON json_t *owner = json_object();
    owner_describe(root, NULL, owner);
    AS_OWNER_OF(owner);
    AUTO_FREE char *inside = text_format("/proc/%d/root%s", root->pid, include);
    size_t prefix = strlen(inside) - strlen(include);
    bool readable = faccessat(AT_FDCWD, inside, R_OK, AT_EACCESS) == 0;
    FTS *walk = readable ? fts_open((char *[]){inside, NULL},
                                    FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL)
                         : NULL;
    int error = walk ? 0 : errno;
    for (const FTSENT *entry; !error && (entry = fts_read(walk));) {
        struct statx status;
        int kind = entry->fts_info;
        if (kind == FTS_DNR || kind == FTS_ERR)
            error = entry->fts_errno;
        if ((kind != FTS_F && kind != FTS_D && kind != FTS_SL) ||
            statx(AT_FDCWD, entry->fts_path, kind == FTS_SL ? AT_SYMLINK_NOFOLLOW : 0,
                  STATX_BASIC_STATS, &status) < 0)
            continue;
        const char *path = entry->fts_path + prefix;
        struct file *file = find_file(files, names, path);
        if (!file)
            name_file(files, names, path,
                      file = add_file(files, path, entry->fts_path, &status, root));
        file->travels = true;
    }
    if (walk)
        (void)fts_close(walk);
    return error ? fail_errno(error, "cannot read all of %s", include) : 0;
}

/* One that the tree does not hold is read as its user, and within its root. */
static int open_content(const struct file *file) {
    if (file->held)
        return open(file->source, O_RDONLY | O_CLOEXEC);
    AUTO_CLOSE int root = open(process_path(file->process->pid, "root").text, O_PATH | O_CLOEXEC);
    struct open_how how = {.flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK, .resolve = RESOLVE_IN_ROOT};
    AS_OWNER_OF(file->owner);
    return (int)syscall(SYS_openat2, root, file->path, &how, sizeof how);
}

static int store_content(struct store_writer *writer, struct file *file) {
    AUTO_CLOSE int fd = open_content(file);
    if (fd < 0)
        return fail_errno(errno, "cannot read %s", file->path);
    int result = store_writer_add_file(writer, fd, 0, file->size, &file->content);
    return result < 0 ? fail(-result, "cannot store %s: %s", file->path, failure_text()) : 0;
}

/* Fills in what depends on all of the file's uses. */
static void complete(struct file *file, const json_t *cache_folders) {
    const struct statx *status = &file->status;
    file->modified_ns = status->stx_mtime.tv_sec * NS_PER_S + status->stx_mtime.tv_nsec;
    file->travels |= is_temporary(file->path, cache_folders) && file->size <= FILE_SIZE_MAX;
    file->owner = json_object();
    owner_describe(file->process, status, file->owner);
    if (!file->shared)
        file->identity = file_identity(status);
    if (!(file->travels || file->external) || !S_ISREG(file->mode) || file->grows)
        file->key = (struct external_key){0};
    char target[PATH_MAX] = "";
    if (S_ISLNK(file->mode) && readlink(file->source, target, sizeof target - 1) > 0)
        file->link = must(strdup(target));
}

static int add_digests(const struct files *files) {
    AUTO_FREE struct digest_job *jobs = allocate(files->count, sizeof *jobs);
    for (size_t i = 0; i < files->count; i++) {
        struct file *file = &files->items[i];
        if (S_ISREG(file->mode) && !file->deleted && (file->size <= FILE_SIZE_MAX || file->travels))
            jobs[i] = (struct digest_job){file->source, file->size, file->shared, file->digest, 0};
    }
    file_digests_take(jobs, files->count);
    for (size_t i = 0; i < files->count; i++)
        if (jobs[i].error)
            return fail_errno(jobs[i].error, "cannot read %s", files->items[i].path);
    return 0;
}

static void recall_digests(struct store *store) {
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    CLEANUP(files_free) struct files files = {0};
    AUTO_JSON json_t *metadata = NULL;
    struct snapshot_info info;
    if (metadata_find_newest(store, NULL, &info) < 0 ||
        snapshot_open(store, info.id, &snapshot) < 0 || metadata_load(snapshot, &metadata) < 0 ||
        read_files(metadata, &files) < 0)
        return;
    for (const struct file *file = files.items; file < files.items + files.count; file++)
        if (*file->identity.text && *file->digest)
            file_digest_remember(file->identity.text, file->size, file->digest);
}

void files_prepare(const struct tree *tree, struct store *store) {
    CLEANUP(files_free) struct files files = {0};
    AUTO_JSON json_t *names = json_object();
    recall_digests(store);
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (ref->fd == HELD_AS_MAPPING && !ref->writable && !ref->deleted &&
            file_ref_is_plain_file(ref))
            add_file_ref(&files, names, ref);
    (void)add_digests(&files);
}

int files_dump(const struct dump_options *options, const struct tree *tree, const struct job *job,
               struct store_writer *writer, json_t *externals, json_t *metadata) {
    CLEANUP(files_free) struct files files = {0};
    AUTO_JSON json_t *names = json_object();
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if ((file_ref_is_plain_file(ref) ||
             (S_ISDIR(ref->status.stx_mode) && !is_under(ref->target, "/proc"))) &&
            !descriptors_replaces(tree, job, ref))
            add_file_ref(&files, names, ref);
    for (size_t i = 0; i < options->include_count; i++)
        TRY(add_included(&files, names, tree->processes.items, options->includes[i]));

    AUTO_JSON json_t *cache_folders = read_cache_folders(tree->processes.items->pid);
    for (struct file *file = files.items; file < files.items + files.count; file++) {
        complete(file, cache_folders);
        if (has_content(file))
            TRY(store_content(writer, file));
        if (*file->key.text) {
            const struct file *other = find_file(&files, names, file->key.text);
            if (other) /* as on two layers of one overlay */
                return fail(OUTCOME_REFUSED,
                            "CRIU cannot tell %s from %s, which has the same inode number",
                            file->path, other->path);
            name_file(&files, names, file->key.text, file);
            json_add(externals, json_string(file->key.text));
        }
        if (options->leave_running && file->writable && !file->grows && !file->travels)
            print_warning(
                "%s is open for writing, and once it changes, this dump cannot be restored; "
                "--include takes it along",
                file->path);
    }
    TRY(add_digests(&files));
    json_t *section = json_array();
    for (size_t i = 0; i < files.count; i++)
        json_add(section, file_to_json(&files.items[i]));
    json_put(metadata, "files", section);
    return 0;
}

static enum finding look_at(const struct file *file) {
    struct statx now;
    int flags = S_ISLNK(file->mode) ? AT_SYMLINK_NOFOLLOW : 0;
    if (file->deleted || statx(AT_FDCWD, file->path, flags, STATX_BASIC_STATS, &now) < 0)
        return FOUND_NOTHING;
    if ((now.stx_mode & S_IFMT) != (file->mode & S_IFMT))
        return FOUND_OTHER;
    if (!S_ISREG(file->mode) || strcmp(file->identity.text, file_identity(&now).text) == 0)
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

static bool blocks_restore(const struct file *file) {
    if (file->found == FOUND_SAME || (file->travels && *file->key.text) || !file->held)
        return false;
    return file->found == FOUND_OTHER || !file->travels;
}

int files_check(const json_t *metadata, struct files *files) {
    TRY(read_files(metadata, files));
    look_at_all(files);
    const struct file *first = NULL;
    size_t count = 0;
    for (const struct file *file = files->items; file < files->items + files->count; file++)
        if (blocks_restore(file) && count++ == 0)
            first = file;
    if (!first)
        return 0;
    AUTO_FREE char *others =
        text_format(", and %zu other%s not match", count - 1, count == 2 ? " does" : "s do");
    return fail(OUTCOME_REFUSED,
                "the process had %s open, which %s%s; put back what it had, or dump it again with "
                "--include",
                first->path, first->found == FOUND_NOTHING ? "is missing" : "has changed",
                count > 1 ? others : "");
}

static int fill(struct snapshot *snapshot, const struct file *file, int fd) {
    TRY(blob_write_out(snapshot, &file->content, fd));
    uint64_t time_ns = file->modified_ns;
    struct timespec time = {(time_t)(time_ns / NS_PER_S), (long)(time_ns % NS_PER_S)};
    (void)futimens(fd, (struct timespec[]){time, time});
    (void)fchmod(fd, file->mode & ACCESSPERMS);
    return 0;
}

/* It appears whole or not at all. */
static int make_file(struct snapshot *snapshot, const struct file *file) {
    AUTO_FREE char *copy = must(strdup(file->path));
    AUTO_FREE char *draft = text_format("%s/.gpusnap-XXXXXX", dirname(copy));
    AUTO_CLOSE int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return fail_errno(errno, "cannot put back %s", file->path);
    int result = fill(snapshot, file, fd);
    if (result == 0 && renameat2(AT_FDCWD, draft, AT_FDCWD, file->path, RENAME_NOREPLACE) < 0 &&
        link(draft, file->path) < 0) /* NFS has no such rename */
        result = fail_errno(errno, "cannot put back %s", file->path);
    (void)unlink(draft);
    return result;
}

static int make(struct snapshot *snapshot, const struct file *file) {
    make_parents(file->path);
    if (S_ISREG(file->mode))
        return make_file(snapshot, file);
    if ((file->link ? symlink(file->link, file->path)
                    : mkdir(file->path, file->mode & ACCESSPERMS)) < 0 &&
        errno != EEXIST)
        return fail_errno(errno, "cannot put back %s", file->path);
    return 0;
}

static int open_private(struct snapshot *snapshot, const struct file *file, int *ret_fd) {
    if (file->writable && !file->deleted && !text_starts_with(file->path, "/dev/shm/"))
        print_warning(
            "%s is in use or out of reach, so the copy gets a private one, which ends with it",
            file->path);
    char name[128];
    COPY_TEXT(name, strrchr(file->path, '/') ? strrchr(file->path, '/') + 1 : "");
    *ret_fd = memfd_create(name, MFD_CLOEXEC);
    return *ret_fd < 0 ? fail_errno(errno, "cannot make a stand-in for %s", file->path)
                       : fill(snapshot, file, *ret_fd);
}

static bool is_in_use(const struct file *file) {
    AUTO_CLOSE int fd = owner_open(file->owner, file->path, O_RDONLY | O_NONBLOCK);
    return file_is_being_written(fd);
}

/* Sets *found to what the copy can use at the path. */
static int put_back(struct snapshot *snapshot, const struct file *file, enum finding *found) {
    bool has_key = *file->key.text;
    if (file->deleted)
        return 0;
    if (has_key && file->writable && *found != FOUND_NOTHING && is_in_use(file))
        *found = FOUND_OTHER; /* two processes must not take one file for their own */
    else if (has_key && file->writable && *found == FOUND_OTHER &&
             set_aside_file(file->owner, file->path) == 0)
        *found = FOUND_NOTHING;
    if (!has_key && *found == FOUND_OTHER)
        print_warning("%s has changed since the dump, and is left as it is", file->path);
    if (*found != FOUND_NOTHING)
        return 0;
    AS_OWNER_OF(file->owner);
    int result = make(snapshot, file);
    if (result == 0)
        *found = FOUND_SAME;
    return has_key && result != -OUTCOME_DAMAGED ? 0 : result;
}

static int restore_file(struct snapshot *snapshot, const struct file *file,
                        struct rpc_session *session) {
    enum finding found = file->found;
    if (file->travels)
        TRY(put_back(snapshot, file, &found));
    if (!*file->key.text)
        return 0;
    int flags = (file->writable ? O_RDWR : O_RDONLY) | O_NONBLOCK;
    AUTO_CLOSE int fd = found == FOUND_SAME ? owner_open(file->owner, file->path, flags) : -1;
    if (fd < 0 && !file->travels)
        return fail(OUTCOME_REFUSED, "the process's user cannot open %s: %s", file->path,
                    strerror(errno));
    if (fd < 0)
        TRY(open_private(snapshot, file, &fd));
    return rpc_inherit(session, file->key.text, fd);
}

int files_restore(struct snapshot *snapshot, const struct files *files,
                  struct rpc_session *session) {
    for (const struct file *file = files->items; file < files->items + files->count; file++)
        TRY(restore_file(snapshot, file, session));
    return 0;
}
