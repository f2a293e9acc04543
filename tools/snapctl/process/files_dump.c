#include "tools/snapctl/process/files.h"

#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <libgen.h>
#include <linux/openat2.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/criu/log.h"
#include "tools/snapctl/process/databases.h"
#include "tools/snapctl/process/descriptors.h"
#include "tools/snapctl/snapshot/metadata.h"

/* A larger one is a data set. It stays where it is, and goes by its size and time. */
#define FILE_SIZE_MAX (8 * GIB)
#define SPARE_BYTES_MAX (64 * MIB)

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
    static const char *const names[] = {"*/.cache", "*/.triton", "*/.nv", "*/.cupy"};
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        found |= path_is_under(path, folders[i]);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        found |= fnmatch(names[i], path, FNM_LEADING_DIR) == 0;
    for (size_t i = 0; i < json_array_size(cache_folders); i++)
        found |= path_is_under(path, json_string_value(json_array_get(cache_folders, i)));
    return found;
}

/* Weights are in the snapshot already, from the GPU, and are of no use without the files beside
 * them. People put compilers' caches on the same volume. */
static bool is_of_model(const char *path) {
    static const char *const patterns[] = {
        "*/models--*",   "*/datasets--*", "*/huggingface/*", "*/modelscope/*",
        "*/torch/hub/*", "*.safetensors", "*.gguf",          "*.onnx",
        "*.ckpt",        "*.pt",          "*.pth",           "*/pytorch_model*.bin"};
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        found |= fnmatch(patterns[i], path, 0) == 0;
    return found && fnmatch("*.so", path, 0) != 0;
}

static bool has_changed_since_start(const struct file *file) {
    return file->modified_ns >= process_start_ns(file->process->pid);
}

static bool is_worth_taking(const struct file *file, const struct locks *locks) {
    if (!S_ISREG(file->mode))
        return S_ISFIFO(file->mode) || (file->temporary && (S_ISDIR(file->mode) || file->link));
    if (strstr(file->path, "/" LIBRARY_NAME))
        return true;
    if (file->size > FILE_SIZE_MAX)
        return file->writable && has_changed_since_start(file);
    if (file->journal) /* an old database must not stand in for a volume that is not mounted */
        return file->temporary || database_is_in_transaction(file, locks);
    return file->writable || (file->temporary && !is_of_model(file->path));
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
        file->held = file->is_only_named = true;
        file->key = key;
        file->deleted = ref->deleted;
        file->grows = !ref->deleted;
        if (file->deleted && file->status.stx_nlink)
            find_other_name(file);
        name_file(files, names, name, file);
        if (!file->deleted)
            name_file(files, names, file->path, file);
    }
    if (file->process->uid == 0 && owner_can_swap(ref->process, file->path))
        file->process = ref->process; /* root would open it for that one too */
    file->is_only_named &= ref->process->uid != 0 && !ref->readable && !ref->writable;
    file->is_open |= ref->fd >= 0;
    file->is_mapped |= ref->fd == HELD_AS_MAPPING;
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

static bool may_be_included(const FTSENT *entry) {
    if (!caller)
        return true;
    AUTO_CLOSE int fd =
        open(entry->fts_path, O_PATH | O_CLOEXEC | (entry->fts_info == FTS_SL ? O_NOFOLLOW : 0));
    return !caller_must_not_read(fd);
}

static int add_included(struct files *files, json_t *names, const struct process *root,
                        const char *include) {
    AUTO_JSON json_t *owner = json_object();
    owner_describe(root, NULL, owner);
    AS_OWNER_OF(owner);
    AUTO_FREE char *inside = must(strdup(process_path(root->pid, "root%s", include).text));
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
        if (!may_be_included(entry))
            error = EACCES;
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
static int open_source(const struct file *file, int flags) {
    if (file->held)
        return open(file->source, (flags & ~O_NOFOLLOW) | O_CLOEXEC);
    AUTO_CLOSE int root = open(process_path(file->process->pid, "root").text, O_PATH | O_CLOEXEC);
    struct open_how how = {.flags = (unsigned)flags | O_CLOEXEC, .resolve = RESOLVE_IN_ROOT};
    AS_OWNER_OF(file->owner);
    return (int)syscall(SYS_openat2, root, file->path, &how, sizeof how);
}

static int store_content(struct store_writer *writer, struct file *file) {
    AUTO_CLOSE int fd = open_source(file, O_RDONLY | O_NONBLOCK);
    if (fd < 0)
        return fail_errno(errno, "cannot read %s", file->path);
    struct stat now; /* a process that shares its descriptors, or its folders, is not frozen */
    if ((file->held || caller) && file->process->uid != 0 &&
        (fstat(fd, &now) < 0 || now.st_ino != file->inode || now.st_dev != file->device))
        return fail(OUTCOME_RETRY, "%s was replaced during the dump", file->path);
    WITH_OWN_FILES;
    int result = store_writer_add_file(writer, fd, 0, file->size, &file->content);
    return result < 0 ? fail(-result, "cannot store %s: %s", file->path, failure_text()) : 0;
}

/* A job moves an input that it has finished, and deletes the folder of an old checkpoint. */
static bool may_be_moved(const struct file *file) {
    if (!file->is_open || file->is_mapped || file->journal || is_of_model(file->path))
        return false;
    return S_ISDIR(file->mode) ? has_changed_since_start(file) : S_ISREG(file->mode);
}

/* Fills in what depends on all of the file's uses. */
static void complete(struct file *file, const json_t *cache_folders, const struct locks *locks,
                     uint64_t *spare_bytes) {
    const struct statx *status = &file->status;
    file->owner = json_object();
    owner_describe(file->process, status, file->owner);
    char target[PATH_MAX] = "";
    AUTO_CLOSE int link = S_ISLNK(file->mode) ? open_source(file, O_PATH | O_NOFOLLOW) : -1;
    if (link >= 0 && !caller_must_not_read(link) &&
        readlinkat(link, "", target, sizeof target - 1) > 0)
        file->link = must(strdup(target));
    if (S_ISREG(file->mode) && file->held && !file->deleted && !file->grows)
        file->journal = database_read_header(file->source, &file->commits);
    file->modified_ns = status->stx_mtime.tv_sec * NS_PER_S + status->stx_mtime.tv_nsec;
    file->device = makedev(status->stx_dev_major, status->stx_dev_minor);
    file->inode = status->stx_ino;
    file->temporary = is_temporary(file->path, cache_folders);
    bool may_be_read = !file->is_only_named || !S_ISREG(file->mode);
    file->travels |= may_be_read && is_worth_taking(file, locks);
    if (!file->shared)
        file->identity = file_identity(status);
    if (!(file->travels || file->external) || !S_ISREG(file->mode) || file->grows)
        file->key = (struct external_key){0};
    if (!file->travels && may_be_read && may_be_moved(file) && file->size < *spare_bytes) {
        *spare_bytes -= file->size;
        file->travels = file->spare = true;
    }
    if (file->travels)
        permissions_describe(file->process, file->path, status, file->owner);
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
        files_read(metadata, &files) < 0)
        return;
    for (const struct file *file = files.items; file < files_end(&files); file++)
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

/* Whether CRIU would look for it by its name. Those of a process in /proc come with the process. */
static bool is_named(const struct file_ref *ref) {
    mode_t mode = ref->status.stx_mode;
    if (S_ISREG(mode) || *ref->target != '/')
        return file_ref_is_plain_file(ref);
    return !S_ISSOCK(mode) && !file_ref_is_gpu_device(ref) && !file_ref_is_terminal(ref) &&
           !file_ref_proc_pid(ref) && !ref->deleted;
}

int files_dump(const struct dump_options *options, const struct tree *tree, const struct job *job,
               struct store_writer *writer, json_t *externals, json_t *metadata) {
    ONLY_READING;
    CLEANUP(files_free) struct files files = {0};
    AUTO_JSON json_t *names = json_object();
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (is_named(ref) && !descriptors_replaces(tree, job, ref))
            add_file_ref(&files, names, ref);
    for (size_t i = 0; i < options->include_count; i++)
        TRY(add_included(&files, names, tree->processes.items, options->includes[i]));

    TRY(locks_read(metadata, &files.locks));
    AUTO_JSON json_t *cache_folders = read_cache_folders(tree->processes.items->pid);
    uint64_t spare_bytes = options->leave_running ? SPARE_BYTES_MAX : 0;
    for (struct file *file = files.items; file < files_end(&files); file++) {
        complete(file, cache_folders, &files.locks, &spare_bytes);
        file->fixed = file->journal && !database_can_move(tree, file);
        if (file_has_content(file))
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
    }
    TRY(add_digests(&files));
    json_t *section = json_array();
    for (size_t i = 0; i < files.count; i++)
        json_add(section, file_to_json(&files.items[i]));
    json_put(metadata, "files", section);
    return 0;
}

int files_dump_watched(const struct process *root, const char *path, json_t *metadata) {
    if (!path)
        return fail(OUTCOME_REFUSED, "%s", CRIU_WATCH_PROBLEM);
    CLEANUP(files_free) struct files files = {0};
    AUTO_JSON json_t *cache_folders = read_cache_folders(root->pid);
    struct process_path source = process_path(root->pid, "root%s", path);
    struct statx status;
    if (statx(AT_FDCWD, source.text, 0, STATX_BASIC_STATS, &status) < 0)
        return fail_errno(errno, "cannot look at %s, which is being watched", path);
    struct file *file = add_file(&files, path, source.text, &status, root);
    file->held = file->watched = true;
    file->temporary = is_temporary(path, cache_folders);
    file->travels = file->temporary && S_ISDIR(file->mode);
    file->owner = json_object();
    owner_describe(root, &status, file->owner);
    permissions_describe(root, path, &status, file->owner);
    json_add(json_object_get(metadata, "files"), file_to_json(file));
    return 0;
}
