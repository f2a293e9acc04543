#include "tools/snapctl/process/input_python.h"

#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/input_files.h"

#define SOURCE_MAX MIB
#define IDENTIFIER "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

struct python python_new(json_t *inputs) {
    return (struct python){json_object(), json_object(), inputs};
}

void python_free(struct python *python) {
    json_decref(python->folders);
    json_decref(python->modules);
}

char *source_read(const char *path, size_t size_max) {
    struct stat status;
    bool is_file = stat(path, &status) == 0 && S_ISREG(status.st_mode);
    size_t size = is_file ? MIN((size_t)status.st_size, size_max) : 0;
    AUTO_CLOSE int fd = size ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    char *text = allocate(size + 1, 1);
    (void)pread_all(fd, text, size, 0);
    return text;
}

static char *parent_of(const char *path, int levels) {
    char *parent = must(strdup(path));
    for (char *slash; levels-- && (slash = strrchr(parent, '/'));)
        *slash = '\0';
    return parent;
}

static void add_key(json_t *object, const char *key) {
    if (!json_object_get(object, key))
        (void)json_object_set_new_nocheck(object, key, json_true());
}

/* An editable install leaves a path: its folder's in a .pth file, or its package's in a finder. */
static void add_editable(struct python *python, const char *packages) {
    AUTO_LISTING struct listing listing = listing_read(AT_FDCWD, packages);
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        bool is_finder = text_starts_with(name, "__editable__") && strstr(name, "_finder.py");
        if (!is_finder && !strstr(name, ".pth"))
            continue;
        AUTO_FREE char *path = text_format("%s/%s", packages, name);
        AUTO_FREE char *text = source_read(path, SOURCE_MAX);
        for (char *rest = text, *word; (word = strsep(&rest, is_finder ? "'" : "\r\n"));) {
            AUTO_FREE char *folder = parent_of(word, is_finder);
            if (*folder == '/')
                add_key(python->folders, folder);
        }
    }
}

/* By its real path, which is how a process's mappings name it. */
static void add_packages(struct python *python, const char *path) {
    AUTO_FREE char *real = realpath(path, NULL);
    inputs_add_packages(python->inputs, "", real ?: path, UINT64_MAX);
    if (strstr(path, "-packages")) /* elsewhere, a .pth file is a PyTorch model */
        add_editable(python, path);
}

static void add_prefix(struct python *python, const char *prefix, const char *version) {
    static const char *const libraries[] = {"lib", "lib64", "local/lib", "local/lib64"};
    const char *const versions[] = {version, "python3"};
    for (size_t i = 0; i < 4 * COUNT_OF(libraries); i++) {
        AUTO_FREE char *path = text_format("%s/%s/%s/%s-packages", prefix, libraries[i / 4],
                                           versions[i / 2 % 2], i % 2 ? "dist" : "site");
        if (access(path, F_OK) == 0)
            add_packages(python, path);
    }
}

void python_add_interpreter(struct python *python, const char *path) {
    AUTO_FREE char *real = realpath(path, NULL);
    if (!real)
        return;
    AUTO_FREE char *prefix = parent_of(path, 2), *base = parent_of(real, 2);
    AUTO_FREE char *marker = text_format("%s/pyvenv.cfg", prefix);
    AUTO_FREE char *settings = source_read(marker, SOURCE_MAX);
    bool is_isolated = *settings && !strcasestr(settings, "include-system-site-packages = true");
    AUTO_FREE char *library = text_format("%s/lib", *settings ? prefix : base);
    AUTO_LISTING struct listing listing = listing_read(AT_FDCWD, library);
    for (int i = 0; i < listing.count; i++) {
        const char *version = listing.entries[i]->d_name;
        if (!text_starts_with(version, basename(real)))
            continue;
        if (*settings)
            add_prefix(python, prefix, version);
        if (is_isolated)
            continue;
        add_prefix(python, base, version);
        AUTO_FREE char *own =
            text_format("%s/.local/lib/%s/site-packages", setting_get("HOME") ?: "", version);
        add_packages(python, own);
    }
}

void python_add_folder(struct python *python, const char *path) {
    add_key(python->folders, path);
}

void python_add_search_path(struct python *python, const char *path) {
    add_key(python->folders, path);
    add_packages(python, path);
}

void python_add_module(struct python *python, const char *text) {
    AUTO_FREE char *name = must(strndup(text, strspn(text, IDENTIFIER)));
    if (*name && strcmp(name, "gpusnap") != 0)
        add_key(python->modules, name);
}

static void add_statement(struct python *python, char *statement) {
    const char *call = strstr(statement, "import_module(") ?: strstr(statement, "__import__(");
    const char *quote = call ? strpbrk(call, "'\"") : NULL;
    if (quote)
        python_add_module(python, quote + 1);
    statement += strspn(statement, " \t");
    bool names_several = text_starts_with(statement, "import ");
    if (!names_several && !text_starts_with(statement, "from "))
        return;
    for (char *rest = strchr(statement, ' '), *name; (name = strsep(&rest, ","));) {
        python_add_module(python, name + strspn(name, " "));
        if (!names_several)
            return;
    }
}

void python_add_imports(struct python *python, const char *source) {
    AUTO_FREE char *copy = must(strdup(source));
    for (char *rest = copy, *statement; (statement = strsep(&rest, "\n;:"));)
        if (strstr(statement, "import"))
            add_statement(python, statement);
}

static void add_imports_of(struct python *python, const char *path) {
    AUTO_FREE char *source = source_read(path, SOURCE_MAX);
    python_add_imports(python, source);
}

void python_add_script(struct python *python, const char *path) {
    AUTO_FREE char *real = realpath(path, NULL);
    if (!real)
        return;
    /* Through a link to the folder, such as `current`, the next release's modules are seen. */
    struct stat status;
    bool is_link = lstat(path, &status) == 0 && S_ISLNK(status.st_mode);
    AUTO_FREE char *folder = parent_of(is_link ? real : path, 1);
    (void)inputs_add_file(python->inputs, path, INPUT_CODE, NULL);
    add_key(python->folders, folder);
    add_imports_of(python, path);
}

/* A package is taken whole, since it may import its parts by names that it computes. */
static void add_module_in(struct python *python, const char *folder, const char *name) {
    AUTO_FREE char *package = text_format("%s/%s", folder, name);
    AUTO_FREE char *file = text_format("%s.py", package);
    AUTO_JSON json_t *added = json_array();
    if (inputs_add_file(python->inputs, file, INPUT_CODE, NULL))
        json_add(added, json_string_nocheck(file));
    inputs_add_folder(python->inputs, package, INPUT_CODE, NULL, added);
    for (size_t i = 0; i < json_array_size(added); i++)
        add_imports_of(python, json_string_value(json_array_get(added, i)));
}

/* An object keeps its order, so this reaches the names that are added meanwhile. */
void python_follow_imports(struct python *python) {
    json_t *modules = python->modules, *folders = python->folders;
    for (void *module = json_object_iter(modules); module;
         module = json_object_iter_next(modules, module))
        for (void *at = json_object_iter(folders); at; at = json_object_iter_next(folders, at))
            add_module_in(python, json_object_iter_key(at), json_object_iter_key(module));
}

void python_add_loaded(json_t *inputs, const struct tree *tree, uint64_t start_ns) {
    struct process_path root = process_path(tree->processes.items->pid, "root");
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        const char *found =
            strstr(ref->target, "/site-packages/") ?: strstr(ref->target, "/dist-packages/");
        if (ref->fd != HELD_AS_MAPPING || !found || strstr(found, "-packages/gpusnap"))
            continue;
        AUTO_FREE char *folder = must(strndup(ref->target, strchr(found + 1, '/') - ref->target));
        inputs_add_packages(inputs, root.text, folder, start_ns);
    }
    inputs_hash(inputs, root.text);
}
