#include "tools/snapctl/process/start_record.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/protocol/start_record_file.h"
#include "common/settings/parse_values.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/process/dump_ability.h"
#include "tools/snapctl/process/input_files.h"
#include "tools/snapctl/process/input_python.h"
#include "tools/snapctl/process/input_search.h"
#include "tools/snapctl/process/input_variables.h"
#include "tools/snapctl/snapshot/metadata.h"

#define RECORD_LINK "/memfd:" START_RECORD_NAME
#define RECORD_SIZE_MAX (64 * MIB)
#define NAMED_CHANGES_MAX 6
#define NAMED_BYTES_MAX 400

static json_t *hash_json(const char *text) {
    struct hash hash = hash_of(text, strlen(text));
    return json_sprintf("%016" PRIx64 "%016" PRIx64, hash.high, hash.low);
}

static json_t *read_patterns(const char *list) {
    json_t *patterns = json_array();
    AUTO_FREE char *copy = must(strdup(list ?: ""));
    char path[PATH_MAX];
    for (char *rest = copy, *pattern; (pattern = strsep(&rest, ","));) {
        pattern += strspn(pattern, " ");
        if (*pattern)
            json_add(
                patterns,
                json_text(strchr(pattern, '/') && parse_path(pattern, path) == 0 ? path : pattern));
    }
    return patterns;
}

/* The values of those that count. */
static json_t *read_variables(const json_t *ignored) {
    json_t *variables = json_object();
    for (char **entry = environ; entry && *entry; entry++) {
        AUTO_FREE char *raw = must(strndup(*entry, strcspn(*entry, "=")));
        AUTO_FREE char *name = text_printable(raw);
        bool counts = strchr(*entry, '=') && !variable_is_ignored(name, ignored);
        AUTO_FREE char *value = counts ? variable_own_value(name, strchr(*entry, '=') + 1) : NULL;
        if (value)
            json_put(variables, name, json_string_nocheck(value));
    }
    return variables;
}

/* Podman and CRI-O name it here. Docker and containerd do not tell a container its image. */
static json_t *read_image(void) {
    AUTO_FREE char *text = source_read("/run/.containerenv", PATH_MAX);
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));)
        if (text_starts_with(line, "imageid="))
            return hash_json(line);
    return NULL;
}

json_t *start_record_new(char *const *words, const char *ignored) {
    json_t *arguments = json_array(), *patterns = read_patterns(ignored);
    for (; *words; words++)
        json_add(arguments, hash_json(*words));
    json_t *variables = read_variables(patterns);
    for (void *at = json_object_iter(variables); at; at = json_object_iter_next(variables, at))
        (void)json_object_iter_set_new(variables, at,
                                       hash_json(json_string_value(json_object_iter_value(at))));
    AUTO_FREE char *folder = getcwd(NULL, 0);
    return must(json_pack("{so so so so so* so}", "arguments", arguments, "variables", variables,
                          "ignored", patterns, "folder", hash_json(folder ?: ""), "image",
                          read_image(), "started_ns", json_count(realtime_ns())));
}

static bool is_record(const char *link) {
    char target[sizeof RECORD_LINK] = "";
    return readlink(link, target, sizeof target - 1) > 0 && strcmp(target, RECORD_LINK) == 0;
}

/* A write beyond `ulimit -f` would bring a signal. */
static int write_within_limit(int fd, const char *text) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && strlen(text) > limit.rlim_cur)
        return EFBIG;
    return pwrite_all(fd, text, strlen(text), 0);
}

int start_record_leave(json_t *record, char *const *words, bool covers_children) {
    AUTO_JSON json_t *variables = read_variables(json_object_get(record, "ignored"));
    json_t *programs = json_object();
    json_put(record, "programs", programs);
    json_put(record, "inputs", inputs_search(words, variables, programs));
    if (!covers_children)
        json_put(record, "pid", json_integer(getpid()));

    if (is_record(short_text("/proc/self/fd/%d", START_RECORD_FD).text)) /* an outer run's */
        (void)close(START_RECORD_FD);
    AUTO_FREE char *text = must(json_dumps(record, JSON_COMPACT));
    AUTO_CLOSE int fd = memfd_create(START_RECORD_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    int error = fd < 0 ? errno : write_within_limit(fd, text);
    if (!error && (fcntl(fd, F_ADD_SEALS, START_RECORD_SEALS) < 0 ||
                   (fcntl(fd, F_DUPFD, START_RECORD_FD) < 0 && dup(fd) < 0)))
        error = errno;
    return error ? fail_errno(error, "cannot record what the program starts from") : 0;
}

static json_t *read_record(const char *link) {
    AUTO_FREE char *text = is_record(link) ? source_read(link, RECORD_SIZE_MAX) : NULL;
    return text ? json_loads(text, 0, NULL) : NULL;
}

json_t *start_record_of(pid_t pid) {
    return read_record(process_path(pid, "fd/%d", START_RECORD_FD).text);
}

static bool covers(const json_t *record, const struct process_list *processes) {
    bool found = !json_object_get(record, "pid");
    for (size_t i = 0; i < processes->count; i++)
        found |= json_number(record, "pid") == (uint64_t)processes->items[i].inner_pid;
    return found;
}

int start_record_dump(const struct tree *tree, bool by_signal, struct store_writer *writer,
                      json_t *metadata) {
    ONLY_READING;
    AUTO_JSON json_t *record = NULL;
    for (const struct file_ref *ref = tree->refs; !record && ref < tree_end(tree); ref++)
        if (strcmp(ref->target, RECORD_LINK) == 0)
            record = read_record(ref->link);
    bool is_job = by_signal || json_object_get(record, "job");
    for (size_t i = 0; i < tree->processes.count; i++)
        is_job |= process_dumps_on_signal(tree->processes.items[i].pid);
    json_put(metadata, "holds_progress", json_boolean(is_job));
    if (!record || !covers(record, &tree->processes))
        return 0;

    json_t *inputs = json_object_get(record, "inputs");
    inputs_drop_outputs(inputs, tree, is_job);
    python_add_loaded(inputs, tree, json_number(record, "started_ns"));
    AUTO_FREE char *text = must(json_dumps(record, JSON_COMPACT));
    struct blob blob;
    WITH_OWN_FILES;
    TRY(store_writer_add_bytes(writer, text, strlen(text), &blob));
    json_put(metadata, "start", blob_json(&blob));
    return 0;
}

int start_record_load(struct snapshot *snapshot, const json_t *metadata, json_t **ret_record) {
    struct blob blob;
    AUTO_FREE void *text = NULL;
    *ret_record = NULL;
    if (!json_object_get(metadata, "start"))
        return 0;
    TRY(blob_from_json(json_object_get(metadata, "start"), &blob));
    TRY(snapshot_load(snapshot, &blob, &text));
    *ret_record = json_loadb(text, blob.size, 0, NULL);
    return metadata_unpack(*ret_record, "its start", "{s[] s{} s{}}", "arguments", "variables",
                           "inputs");
}

static void compare_arguments(const json_t *old, const json_t *new, json_t *changes) {
    size_t same = 0;
    while (json_equal(json_array_get(old, same), json_array_get(new, same)))
        same++;
    if (same < MAX(json_array_size(old), json_array_size(new)))
        json_add(changes, same ? json_sprintf("the command line differs at argument %zu", same)
                               : json_string("the command names another program"));
}

static void compare_variables(json_t *old, json_t *new, const json_t *ignored, json_t *changes) {
    AUTO_JSON json_t *all = json_copy(old);
    (void)json_object_update(all, new);
    for (void *at = json_object_iter(all); at; at = json_object_iter_next(all, at)) {
        const char *name = json_object_iter_key(at);
        const json_t *before = json_object_get(old, name), *now = json_object_get(new, name);
        const char *change = !before ? "is new" : now ? "has changed" : "is unset";
        if (!json_equal(before, now) && !variable_is_ignored(name, ignored))
            json_add(changes, json_sprintf("the variable %s %s", name, change));
    }
}

static void compare_programs(json_t *programs, json_t *changes) {
    for (void *at = json_object_iter(programs); at; at = json_object_iter_next(programs, at)) {
        AUTO_FREE char *old = path_from_json(json_object_iter_value(at));
        AUTO_FREE char *new = program_find(json_object_iter_key(at));
        if (!old || !new || !is_same_file(old, new))
            json_add(changes, json_sprintf("PATH leads to another %s", json_object_iter_key(at)));
    }
}

/* Only where both know it. */
static bool differs(const json_t *dumped, const json_t *present, const char *key) {
    const json_t *old = json_object_get(dumped, key), *new = json_object_get(present, key);
    return old && new && !json_equal(old, new);
}

static bool has_pattern(const json_t *patterns, const char *wanted) {
    bool found = false;
    for (size_t i = 0; i < json_array_size(patterns); i++)
        found |= strcmp(json_string_value(json_array_get(patterns, i)) ?: "", wanted) == 0;
    return found;
}

int start_record_compare(const json_t *dumped, const json_t *present) {
    AUTO_JSON json_t *changes = json_array();
    AUTO_JSON json_t *ignored = json_copy(json_object_get(present, "ignored"));
    (void)json_array_extend(ignored, json_object_get(dumped, "ignored"));
    compare_arguments(json_object_get(dumped, "arguments"), json_object_get(present, "arguments"),
                      changes);
    if (differs(dumped, present, "image"))
        json_add(changes, json_string("the container's image has changed"));
    if (differs(dumped, present, "folder") && !has_pattern(ignored, "PWD"))
        json_add(changes, json_string("the working directory (PWD) has changed"));
    compare_variables(json_object_get(dumped, "variables"), json_object_get(present, "variables"),
                      ignored, changes);
    compare_programs(json_object_get(dumped, "programs"), changes);
    inputs_compare(json_object_get(dumped, "inputs"), ignored, changes);

    size_t count = json_array_size(changes), named = 0;
    if (!count)
        return 0;
    failure_set("%s", json_string_value(json_array_get(changes, named++)));
    while (named < MIN(count, NAMED_CHANGES_MAX) && strlen(failure_text()) < NAMED_BYTES_MAX)
        failure_set("%s, %s", failure_text(), json_string_value(json_array_get(changes, named++)));
    if (named < count)
        failure_set("%s, and %zu more", failure_text(), count - named);
    return -OUTCOME_REFUSED;
}

bool dump_holds_progress(const json_t *metadata) {
    return json_is_true(json_object_get(metadata, "holds_progress"));
}
