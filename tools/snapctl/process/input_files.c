#include "tools/snapctl/process/input_files.h"

#include <dirent.h>
#include <fnmatch.h>
#include <regex.h>
#include <unistd.h>

#include "common/store/open.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/databases.h"
#include "tools/snapctl/process/file_digest.h"
#include "tools/snapctl/snapshot/metadata.h"

#define SMALL_FILE_MAX (32 * MIB)
#define HASHED_DATA_MAX (128 * MIB) /* beyond that, small files go by size and time too */
#define INPUTS_MAX 8192 /* from then on no folder of code is read; for data, from half of it */
#define FOLDER_ENTRIES_MAX 2048
#define VARIABLE_ENTRIES_MAX 512

bool input_label_is_output(const char *label) {
    static const char pattern[] =
        "^-o$|(^|[^a-z])(logs?|logging|out|outputs?|save|results?|pid|cache|te?mp|metrics|stats|"
        "status|state|progress|tee)[-_.]?(dir|directory|folder|file|path|root|home|to)?$";
    static regex_t regex;
    static bool is_compiled;
    if (!is_compiled && regcomp(&regex, pattern, REG_EXTENDED | REG_ICASE | REG_NOSUB))
        must(NULL);
    is_compiled = true;
    return regexec(&regex, label, 0, NULL, 0) == 0;
}

static bool has_suffix(const char *name, const char *suffixes) {
    const char *dot = strrchr(name, '.'), *found = dot ? strstr(suffixes, dot) : NULL;
    return found && found[strlen(dot)] == ' ';
}

static bool is_output_file(const char *name) {
    return has_suffix(name, ".log .out .err .pid .lock .tmp .pyc ");
}

static bool is_store(const char *path) {
    AUTO_FREE char *marker = text_format("%s/" MARKER_NAME, path);
    return access(marker, F_OK) == 0;
}

static bool is_listed(const char *folder, const struct dirent *entry, enum input_kind kind) {
    const char *name = entry->d_name;
    if (kind == INPUT_PACKAGES)
        return has_suffix(name, strstr(folder, "-packages")
                                    ? ".dist-info .egg-info .egg-link .egg .pth .py "
                                    : ".dist-info .egg-info ") &&
               !text_starts_with(name, "gpusnap");
    if (*name == '.' || strcmp(name, "__pycache__") == 0 || entry->d_type == DT_SOCK)
        return false;
    if (entry->d_type == DT_REG)
        return kind == INPUT_CODE || !is_output_file(name);
    AUTO_FREE char *path = text_format("%s/%s", folder, name);
    return (kind == INPUT_CODE || !input_label_is_output(name)) && !is_store(path);
}

/* The names that count, as an object's keys. Uses up `budget`, and stops if that runs out. */
static json_t *list_names(const char *root, const char *path, enum input_kind kind,
                          size_t *budget) {
    json_t *names = json_object();
    AUTO_FREE char *folder = text_format("%s%s", root, path);
    DIR *stream = opendir(folder);
    for (const struct dirent *entry; stream && *budget && (entry = readdir(stream)); --*budget)
        if (is_listed(folder, entry, kind))
            (void)json_object_set_new_nocheck(names, entry->d_name, json_true());
    if (stream)
        (void)closedir(stream);
    return names;
}

static bool look(const char *root, const char *path, struct statx *ret_status) {
    AUTO_FREE char *whole = text_format("%s%s", root, path);
    return statx(AT_FDCWD, whole, 0, STATX_BASIC_STATS, ret_status) == 0;
}

static uint64_t modified_ns(const struct statx *status) {
    return status->stx_mtime.tv_sec * NS_PER_S + status->stx_mtime.tv_nsec;
}

static const char *text_of(const json_t *entry, const char *key) {
    return json_string_value(json_object_get(entry, key)) ?: "";
}

/* JSON's keys must be UTF-8, so any other path is in its entry too. NULL if it has one already. */
static json_t *add_entry(json_t *inputs, const char *path, enum input_kind kind,
                         const char *variable) {
    AUTO_FREE char *key = text_printable(path);
    json_t *entry = json_object_get(inputs, key);
    if (entry && json_number(entry, "kind") >= kind)
        return NULL;
    json_put(inputs, key, entry = json_pack("{si}", "kind", kind));
    if (strcmp(key, path) != 0)
        json_put(entry, "path", path_json(path));
    if (variable)
        json_put(entry, "variable", json_text(variable));
    return entry;
}

static char *path_of(const char *key, const json_t *entry) {
    return path_from_json(json_object_get(entry, "path")) ?: must(strdup(key));
}

static json_t *add_file(json_t *inputs, const char *path, const struct statx *status,
                        enum input_kind kind, const char *variable) {
    json_t *entry = S_ISREG(status->stx_mode) ? add_entry(inputs, path, kind, variable) : NULL;
    json_put(entry, "size", json_count(status->stx_size));
    json_put(entry, "modified_ns", json_count(modified_ns(status)));
    json_put(entry, "identity", json_string(file_identity(status).text));
    return entry;
}

bool inputs_add_file(json_t *inputs, const char *path, enum input_kind kind, const char *variable) {
    struct statx status;
    return (kind != INPUT_DATA || !is_output_file(path)) && look("", path, &status) &&
           add_file(inputs, path, &status, kind, variable);
}

static void put_names(json_t *entry, json_t *names) {
    json_t *printable = json_object();
    json_put(entry, "names", printable);
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        AUTO_FREE char *name = text_printable(json_object_iter_key(at));
        json_put(printable, name, json_true());
    }
}

void inputs_add_folder(json_t *inputs, const char *path, enum input_kind kind, const char *variable,
                       json_t *added) {
    size_t budget = variable ? VARIABLE_ENTRIES_MAX : FOLDER_ENTRIES_MAX;
    AUTO_JSON json_t *queue = json_array(), *found = json_object();
    if (!is_store(path) && json_object_size(inputs) < INPUTS_MAX / (kind == INPUT_DATA ? 2 : 1))
        json_add(queue, json_string_nocheck(path));
    for (size_t i = 0; i < json_array_size(queue) && budget; i++) {
        const char *folder = json_string_value(json_array_get(queue, i));
        AUTO_JSON json_t *names = list_names("", folder, kind, &budget);
        /* An empty folder is there to be filled. */
        if (kind == INPUT_DATA && budget && json_object_size(names))
            put_names(add_entry(found, folder, kind, variable), names);
        for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
            AUTO_FREE char *child = text_format("%s/%s", folder, json_object_iter_key(at));
            struct statx status;
            if ((variable && !budget) || !look("", child, &status))
                continue;
            if (S_ISDIR(status.stx_mode))
                json_add(queue, json_string_nocheck(child));
            else if (kind == INPUT_DATA)
                (void)add_file(found, child, &status, kind, variable);
            else if (has_suffix(child, ".py ") && add_file(inputs, child, &status, kind, NULL))
                json_add(added, json_string_nocheck(child));
        }
    }
    if (variable && !budget)
        return;
    for (void *at = json_object_iter(found); at; at = json_object_iter_next(found, at))
        json_put(json_object_iter_value(at), "group", json_count(json_object_size(inputs) + 1));
    (void)json_object_update_missing(inputs, found);
}

/* RECORD has the hash of each of a package's files, so it tells two builds of a version apart. */
static void add_package(json_t *inputs, const char *root, const char *path) {
    static const char *const descriptions[] = {"/RECORD", "/METADATA", "/PKG-INFO", ""};
    for (size_t i = 0; i < COUNT_OF(descriptions); i++) {
        AUTO_FREE char *file = text_format("%s%s", path, descriptions[i]);
        struct statx status;
        if (look(root, file, &status) && S_ISREG(status.stx_mode)) {
            (void)add_file(inputs, file, &status, INPUT_CODE, NULL);
            return;
        }
    }
    (void)add_entry(inputs, path, INPUT_CODE, NULL); /* which must only go on existing */
}

void inputs_add_packages(json_t *inputs, const char *root, const char *path, uint64_t start_ns) {
    json_t *entry = add_entry(inputs, path, INPUT_PACKAGES, NULL);
    if (!entry)
        return;
    AUTO_JSON json_t *names = list_names(root, path, INPUT_PACKAGES, &(size_t){INPUTS_MAX});
    const char *name;
    json_t *value;
    void *next;
    json_object_foreach_safe(names, next, name, value) {
        AUTO_FREE char *package = text_format("%s/%s", path, name);
        struct statx status;
        if (look(root, package, &status) && modified_ns(&status) > start_ns)
            (void)json_object_del(names, name);
        else
            add_package(inputs, root, package);
    }
    put_names(entry, names);
}

/* What is at each entry's path now. */
struct observations {
    struct observation {
        const char *key;
        json_t *entry;
        char *path; /* below the root */
        char digest[DIGEST_SIZE];
        struct statx status; /* zeros if it is missing */
    } * items;
    struct digest_job *jobs;
    size_t count;
};

static struct observations observations_new(json_t *inputs, const char *root) {
    size_t count = json_object_size(inputs);
    struct observations all = {allocate(count, sizeof *all.items),
                               allocate(count, sizeof *all.jobs), 0};
    for (void *at = json_object_iter(inputs); at; at = json_object_iter_next(inputs, at)) {
        struct observation *item = &all.items[all.count++];
        item->key = json_object_iter_key(at);
        item->entry = json_object_iter_value(at);
        AUTO_FREE char *path = path_of(item->key, item->entry);
        item->path = text_format("%s%s", root, path);
    }
    return all;
}

static void observations_free(struct observations *all) {
    for (size_t i = 0; i < all->count; i++)
        free(all->items[i].path);
    free(all->items);
    free(all->jobs);
}

static void ask_for_digest(const struct observations *all, size_t i) {
    struct observation *item = &all->items[i];
    all->jobs[i] =
        (struct digest_job){item->path, json_number(item->entry, "size"), .digest = item->digest};
}

void inputs_hash(json_t *inputs, const char *root) {
    CLEANUP(observations_free) struct observations all = observations_new(inputs, root);
    uint64_t data_bytes = 0;
    for (size_t i = 0; i < all.count; i++) {
        json_t *entry = all.items[i].entry;
        uint64_t size = json_number(entry, "size");
        if (!json_object_get(entry, "size") || json_object_get(entry, "digest"))
            continue;
        json_put(entry, "digest", json_string("")); /* never to be hashed later */
        bool is_data = json_number(entry, "kind") == INPUT_DATA;
        if (size > SMALL_FILE_MAX || (is_data && data_bytes + size > HASHED_DATA_MAX))
            continue;
        data_bytes += is_data ? size : 0;
        ask_for_digest(&all, i);
    }
    file_digests_take(all.jobs, all.count);
    for (size_t i = 0; i < all.count; i++)
        if (*all.items[i].digest)
            json_put(all.items[i].entry, "digest", json_string(all.items[i].digest));
}

/* Reads only the files that have been touched, and of each as much as there was. */
static void read_present(const struct observations *all) {
    for (size_t i = 0; i < all->count; i++) {
        struct observation *item = &all->items[i];
        const char *digest = text_of(item->entry, "digest");
        if (!look("", item->path, &item->status) || !*digest || !S_ISREG(item->status.stx_mode))
            continue;
        if (strcmp(text_of(item->entry, "identity"), file_identity(&item->status).text) == 0)
            COPY_TEXT(item->digest, digest);
        else if (json_number(item->entry, "size") <= MIN(item->status.stx_size, SMALL_FILE_MAX))
            ask_for_digest(all, i);
    }
    file_digests_take(all->jobs, all->count);
}

static bool starts_the_same(const struct observation *item) {
    return *item->digest && strcmp(item->digest, text_of(item->entry, "digest")) == 0;
}

static bool is_same_file_now(const struct observation *item) {
    uint64_t then = json_number(item->entry, "modified_ns"), now = modified_ns(&item->status);
    /* An image's layers, and many archives, keep only whole seconds. */
    uint64_t unit = then % NS_PER_S && now % NS_PER_S ? 1 : NS_PER_S;
    return S_ISREG(item->status.stx_mode) &&
           item->status.stx_size == json_number(item->entry, "size") &&
           (*text_of(item->entry, "digest") ? starts_the_same(item) : then / unit == now / unit);
}

/* The names that a folder has gained, as an object's keys; NULL for a file. */
static json_t *read_additions(const struct observation *item) {
    const json_t *old = json_object_get(item->entry, "names");
    if (!old)
        return NULL;
    AUTO_JSON json_t *now = json_object(),
                     *names = list_names("", item->path, json_number(item->entry, "kind"),
                                         &(size_t){INPUTS_MAX});
    put_names(now, names);
    json_t *additions = json_incref(json_object_get(now, "names"));
    for (void *at = json_object_iter((json_t *)old); at;
         at = json_object_iter_next((json_t *)old, at))
        (void)json_object_del(additions, json_object_iter_key(at));
    return additions;
}

static struct short_text inode_text(const struct statx *status) {
    return short_text("%x:%x:%llx", status->stx_dev_major, status->stx_dev_minor, status->stx_ino);
}

static bool has_output_name(const struct observation *item) {
    const char *name = basename(item->key);
    AUTO_FREE char *stem = must(strndup(name, strcspn(name, ".")));
    return json_number(item->entry, "kind") == INPUT_DATA && input_label_is_output(stem);
}

/* These are often opened for writing only to be read, as by numpy.memmap(). */
static bool are_unwritten_weights(const struct observation *item) {
    return has_suffix(item->key, ".bin .npy .safetensors .gguf .onnx .ckpt .pt .pth .h5 ") &&
           !has_output_name(item) && item->status.stx_size && is_same_file_now(item);
}

/* Nothing tells who has changed a file that is closed again. For a server the safe guess is someone
 * else, unless it has only grown, has an output's name, or is a database. */
static bool is_written(const struct observation *item, const json_t *held, bool is_job) {
    AUTO_JSON json_t *additions = read_additions(item);
    if (additions)
        return json_object_size(additions);
    if (json_object_get(held, inode_text(&item->status).text))
        return is_job || !are_unwritten_weights(item);
    return !is_same_file_now(item) &&
           (is_job || starts_the_same(item) || has_output_name(item) ||
            database_read_header(item->path, &(uint64_t){0}) != JOURNAL_NONE);
}

void inputs_drop_outputs(json_t *inputs, const struct tree *tree, bool is_job) {
    AUTO_JSON json_t *held = json_object(), *written_groups = json_object();
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (ref->fd >= 0 ? ref->writable : ref->shared)
            json_put(held, inode_text(&ref->status).text, json_true());
    CLEANUP(observations_free)
    struct observations all =
        observations_new(inputs, process_path(tree->processes.items->pid, "root").text);
    AUTO_FREE bool *written = allocate(all.count, sizeof *written);
    read_present(&all);
    for (size_t i = 0; i < all.count; i++) {
        const json_t *entry = all.items[i].entry;
        written[i] =
            json_number(entry, "kind") == INPUT_DATA && is_written(&all.items[i], held, is_job);
        if (written[i] && json_number(entry, "group"))
            json_put(written_groups, number_text(json_number(entry, "group")).text, json_true());
    }
    /* A folder that has been written to will gain more files, and a job may delete the old ones. */
    for (size_t i = 0; i < all.count; i++) {
        const json_t *entry = all.items[i].entry;
        bool is_beside =
            json_object_get(written_groups, number_text(json_number(entry, "group")).text);
        bool is_folder =
            json_number(entry, "kind") == INPUT_DATA && json_object_get(entry, "names");
        if (written[i] || (is_job ? is_beside || is_folder : is_beside && is_folder))
            (void)json_object_del(inputs, all.items[i].key);
    }
}

static bool is_ignored(const char *path, const json_t *entry, const json_t *ignored) {
    const char *variable = text_of(entry, "variable");
    for (size_t i = 0; i < json_array_size(ignored); i++) {
        const char *pattern = json_string_value(json_array_get(ignored, i)) ?: "";
        if (*pattern == '/' ? fnmatch(pattern, path, FNM_LEADING_DIR) == 0
                            : fnmatch(pattern, basename(path), 0) == 0 ||
                                  (*variable && fnmatch(pattern, variable, 0) == 0))
            return true;
    }
    return false;
}

static void note(const char *path, const json_t *entry, const char *change, const json_t *ignored,
                 json_t *changes) {
    const char *variable = text_of(entry, "variable");
    if (!is_ignored(path, entry, ignored))
        json_add(changes, *variable ? json_sprintf("%s (in %s) %s", path, variable, change)
                                    : json_sprintf("%s %s", path, change));
}

static void compare_folder(const struct observation *item, const json_t *ignored, json_t *changes) {
    AUTO_JSON json_t *additions = read_additions(item);
    for (void *at = json_object_iter(additions); at; at = json_object_iter_next(additions, at)) {
        AUTO_FREE char *path = text_format("%s/%s", item->key, json_object_iter_key(at));
        note(path, item->entry, "is new", ignored, changes);
    }
}

/* A copy may have added to a log that its original never wrote to. */
static bool has_changed(const struct observation *item) {
    return !is_same_file_now(item) && !(starts_the_same(item) && has_output_name(item));
}

void inputs_compare(json_t *inputs, const json_t *ignored, json_t *changes) {
    CLEANUP(observations_free) struct observations all = observations_new(inputs, "");
    read_present(&all);
    for (const struct observation *item = all.items; item < all.items + all.count; item++) {
        if (json_object_get(item->entry, "names"))
            compare_folder(item, ignored, changes);
        else if (!item->status.stx_mode)
            note(item->key, item->entry, "is missing", ignored, changes);
        else if (json_object_get(item->entry, "size") && has_changed(item))
            note(item->key, item->entry, "has changed", ignored, changes);
    }
}
