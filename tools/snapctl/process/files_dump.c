#include "tools/snapctl/process/files_dump.h"

#include <dirent.h>
#include <errno.h>
#include <fts.h>
#include <libgen.h>
#include <linux/openat2.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/descriptors_dump.h"
#include "tools/snapctl/process/file_digest.h"
#include "tools/snapctl/snapshot/metadata.h"

/* A larger one is a data set. It stays where it is, and goes by its size and time. */
#define FILE_SIZE_MAX (8 * GIB)

static bool is_under(const char *path, const char *folder) {
    size_t length = strlen(folder);
    while (length && folder[length - 1] == '/')
        length--;
    return length && strncmp(path, folder, length) == 0 && (!path[length] || path[length] == '/');
}

/* The folders that its environment names for caches and temporary files. */
static json_t *read_own_folders(pid_t pid) {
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

static bool is_fleeting(const char *path, const json_t *own_folders) {
    static const char *const folders[] = {"/tmp", "/var/tmp", "/dev/shm", "/var/cache", "/run"};
    static const char *const names[] = {"/.cache/", "/.triton/", "/.nv/", "/.cupy/"};
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        found |= is_under(path, folders[i]);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        found |= strstr(path, names[i]) != NULL;
    for (size_t i = 0; i < json_array_size(own_folders); i++)
        found |= is_under(path, json_string_value(json_array_get(own_folders, i)));
    return found;
}

static void recall_digests(struct store *store, json_t *digests) {
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    AUTO_JSON json_t *metadata = NULL;
    struct snapshot_info info;
    if (metadata_find_newest(store, NULL, &info) < 0 ||
        snapshot_open(store, info.id, &snapshot) < 0 || metadata_load(snapshot, &metadata) < 0)
        return;
    const json_t *files = json_object_get(metadata, "files");
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        const char *identity = json_string_value(json_object_get(file, "identity"));
        if (identity && json_object_get(file, "digest"))
            (void)json_object_set(digests, identity, json_object_get(file, "digest"));
    }
}

/* Whether the link still leads to the file that was looked at, unchanged. */
static bool is_unchanged(const struct file_ref *file_ref) {
    struct statx now;
    return statx(AT_FDCWD, file_ref->link, 0, STATX_BASIC_STATS, &now) == 0 &&
           strcmp(identity_of(&now).text, identity_of(&file_ref->status).text) == 0;
}

json_t *inventory_prepare(const struct tree *tree, struct store *store) {
    json_t *digests = json_object();
    recall_digests(store, digests);
    AUTO_FREE struct digest_job *jobs = allocate(tree->count, sizeof *jobs);
    AUTO_FREE const struct file_ref **hashed = allocate(tree->count, sizeof *hashed);
    size_t count = 0;
    for (const struct file_ref *file_ref = tree->file_refs; file_ref < tree_end(tree); file_ref++) {
        struct identity identity = identity_of(&file_ref->status);
        if (file_ref->fd != HELD_AS_MAPPING || file_ref->writable ||
            json_object_get(digests, identity.text) || file_ref->status.stx_size > FILE_SIZE_MAX ||
            !file_ref_is_plain_file(file_ref))
            continue;
        json_put(digests, identity.text, json_null());
        hashed[count] = file_ref;
        jobs[count++] =
            (struct digest_job){.path = file_ref->link, .size = file_ref->status.stx_size};
    }
    digests_take(jobs, count);
    for (size_t i = 0; i < count; i++)
        if (!jobs[i].error && is_unchanged(hashed[i]))
            json_put(digests, identity_of(&hashed[i]->status).text, json_string(jobs[i].digest));
    return digests;
}

/* One file, with all that the tree does with it. */
struct item {
    char *path, *source;
    struct statx status;
    const struct process *process;
    struct external_key key; /* empty unless it is held */
    bool writable, shared, deleted, included;
    bool external;     /* CRIU is not to open it by its path */
    bool only_written; /* so it may grow, and is opened by its path */
};

struct items {
    struct item *all;
    size_t count, capacity;
    json_t *places; /* the index of each, by key and by path */
};

static void items_free(struct items *items) {
    for (size_t i = 0; i < items->count; i++) {
        free(items->all[i].path);
        free(items->all[i].source);
    }
    free(items->all);
    json_decref(items->places);
}

static struct item *find_item(const struct items *items, const char *name) {
    const json_t *place = json_object_get(items->places, name);
    return place ? &items->all[json_integer_value(place)] : NULL;
}

static struct item *add_item(struct items *items, const char *path, const char *source,
                             const struct statx *status, const struct process *process) {
    if (array_reserve(&items->all, &items->capacity, items->count + 1, sizeof *items->all) < 0)
        must(NULL);
    items->all[items->count] =
        (struct item){must(strdup(path)), must(strdup(source)), *status, .process = process};
    return &items->all[items->count++];
}

static void name_item(struct items *items, const char *name, const struct item *item) {
    (void)json_object_set_new_nocheck(items->places, name,
                                      json_count((uint64_t)(item - items->all)));
}

/* sem_open() makes its file under one name, maps it, and then gives it another. */
static void find_other_name(struct item *item) {
    AUTO_FREE char *old = must(strdup(item->path));
    const char *parent = dirname(old);
    AUTO_FREE char *inside = text_format("/proc/%d/root%s", item->process->pid, parent);
    DIR *folder = opendir(inside);
    for (const struct dirent *entry; folder && item->deleted && (entry = readdir(folder));) {
        if (entry->d_ino == item->status.stx_ino) {
            free(item->path);
            item->path = text_format("%s/%s", parent, entry->d_name);
            item->deleted = false;
        }
    }
    if (folder)
        (void)closedir(folder);
}

static void add_file_ref(struct items *items, const struct file_ref *file_ref) {
    struct external_key key = file_ref_key(file_ref);
    AUTO_FREE char *name = text_format("%s%x:%x", key.text, file_ref->status.stx_dev_major,
                                       file_ref->status.stx_dev_minor);
    struct item *item = find_item(items, name);
    if (!item) {
        item =
            add_item(items, file_ref->target, file_ref->link, &file_ref->status, file_ref->process);
        item->key = key;
        item->deleted = file_ref->deleted;
        item->only_written = !file_ref->deleted;
        if (item->deleted && item->status.stx_nlink)
            find_other_name(item);
        name_item(items, name, item);
        if (!item->deleted)
            name_item(items, item->path, item);
    }
    item->writable |= file_ref->writable;
    item->shared |= file_ref->shared;
    item->only_written &= streams_reopen(file_ref);
    /* CRIU would open it as root, wherever the user's links then lead. */
    item->external |= file_ref->foreign || file_ref->process->uid != 0;
    item->included |= file_ref->deleted; /* CRIU is told that it is external, whatever its size */
}

int inventory_check_includes(pid_t root, const char *const *includes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        AUTO_FREE char *inside = text_format("/proc/%d/root%s", root, includes[i]);
        if (access(inside, F_OK) < 0)
            return fail(OUTCOME_USAGE, "--include: %s: %s", includes[i], strerror(errno));
    }
    return 0;
}

static int add_included(struct items *items, const struct process *root, const char *include) {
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
        struct item *item = find_item(items, path);
        if (!item)
            name_item(items, path, item = add_item(items, path, entry->fts_path, &status, root));
        item->included = true;
    }
    if (walk)
        (void)fts_close(walk);
    return error ? fail_errno(error, "cannot read all of %s", include) : 0;
}

/* One that the tree does not hold is read as its user, and within its root. */
static int open_content(const struct item *item, const json_t *entry) {
    if (*item->key.text)
        return open(item->source, O_RDONLY | O_CLOEXEC);
    AUTO_FREE char *path = text_format("/proc/%d/root", item->process->pid);
    AUTO_CLOSE int root = open(path, O_PATH | O_CLOEXEC);
    struct open_how how = {.flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK, .resolve = RESOLVE_IN_ROOT};
    AS_OWNER_OF(entry);
    return (int)syscall(SYS_openat2, root, item->path, &how, sizeof how);
}

static int store_content(struct store_writer *writer, const struct item *item, json_t *entry) {
    AUTO_CLOSE int fd = open_content(item, entry);
    if (fd < 0)
        return fail_errno(errno, "cannot read %s", item->path);
    struct blob content;
    int result = store_writer_add_file(writer, fd, 0, item->status.stx_size, &content);
    if (result < 0)
        return fail(-result, "cannot store %s: %s", item->path, failure_text());
    json_put(entry, "content", blob_json(&content));
    return 0;
}

static void put_if(json_t *entry, const char *key, bool holds) {
    if (holds)
        json_put(entry, key, json_true());
}

static json_t *describe(const struct item *item, bool travels) {
    const struct statx *status = &item->status;
    json_t *entry = must(
        json_pack("{sosososo}", "path", path_json(item->path), "size", json_count(status->stx_size),
                  "mode", json_count(status->stx_mode), "modified_ns",
                  json_count(status->stx_mtime.tv_sec * NS_PER_S + status->stx_mtime.tv_nsec)));
    owner_describe(item->process, status, entry);
    put_if(entry, "held", *item->key.text);
    put_if(entry, "travels", travels);
    put_if(entry, "deleted", item->deleted);
    put_if(entry, "writable", item->writable);
    put_if(entry, "shared", item->shared);
    put_if(entry, "grows", item->only_written);
    if (!item->shared)
        json_put(entry, "identity", json_string(identity_of(status).text));
    if ((travels || item->external) && *item->key.text && S_ISREG(status->stx_mode) &&
        !item->only_written)
        json_put(entry, "key", json_string(item->key.text));
    char target[PATH_MAX] = "";
    if (S_ISLNK(status->stx_mode) && readlink(item->source, target, sizeof target - 1) > 0)
        json_put(entry, "link", path_json(target));
    return entry;
}

static int add_digests(const struct items *items, const json_t *known, json_t *section) {
    AUTO_FREE struct digest_job *jobs = allocate(items->count, sizeof *jobs);
    AUTO_FREE size_t *places = allocate(items->count, sizeof *places);
    size_t count = 0;
    for (size_t i = 0; i < items->count; i++) {
        const struct item *item = &items->all[i];
        json_t *entry = json_array_get(section, i);
        if (!S_ISREG(item->status.stx_mode) || item->deleted ||
            (item->status.stx_size > FILE_SIZE_MAX && !item->included))
            continue;
        json_t *digest =
            item->shared ? NULL : json_object_get(known, identity_of(&item->status).text);
        if (json_is_string(digest)) {
            json_put(entry, "digest", json_incref(digest));
        } else {
            places[count] = i;
            jobs[count++] =
                (struct digest_job){.path = item->source, .size = item->status.stx_size};
        }
    }
    digests_take(jobs, count);
    for (size_t i = 0; i < count; i++) {
        if (jobs[i].error)
            return fail_errno(jobs[i].error, "cannot read %s", items->all[places[i]].path);
        json_put(json_array_get(section, places[i]), "digest", json_string(jobs[i].digest));
    }
    return 0;
}

int inventory_take(const struct inventory *inventory, json_t *externals, json_t **ret_section) {
    const struct tree *tree = inventory->tree;
    CLEANUP(items_free) struct items items = {.places = json_object()};
    for (const struct file_ref *file_ref = tree->file_refs; file_ref < tree_end(tree); file_ref++)
        if ((file_ref_is_plain_file(file_ref) ||
             (S_ISDIR(file_ref->status.stx_mode) && !is_under(file_ref->target, "/proc"))) &&
            !streams_claim(tree, inventory->job, file_ref))
            add_file_ref(&items, file_ref);
    for (size_t i = 0; i < inventory->include_count; i++)
        TRY(add_included(&items, tree->processes.items, inventory->includes[i]));

    AUTO_JSON json_t *own_folders = read_own_folders(tree->processes.items->pid);
    *ret_section = json_array();
    for (const struct item *item = items.all; item < items.all + items.count; item++) {
        bool travels = item->included || (is_fleeting(item->path, own_folders) &&
                                          item->status.stx_size <= FILE_SIZE_MAX);
        json_t *entry = describe(item, travels);
        json_add(*ret_section, entry);
        if (travels && S_ISREG(item->status.stx_mode))
            TRY(store_content(inventory->writer, item, entry));
        if (json_object_get(entry, "key")) {
            if (find_item(&items, item->key.text)) /* as on two layers of one overlay */
                return fail(OUTCOME_REFUSED,
                            "CRIU cannot tell %s from %s, which has the same inode number",
                            item->path, find_item(&items, item->key.text)->path);
            name_item(&items, item->key.text, item);
            json_add(externals, json_string(item->key.text));
        }
        if (inventory->runs_on && item->writable && !item->only_written && !travels)
            print_warning(
                "%s is open for writing, and once it changes, this dump cannot be restored; "
                "--include takes it along",
                item->path);
    }
    return add_digests(&items, inventory->digests, *ret_section);
}
