#include "tools/snapctl/process/input_search.h"

#include <ctype.h>
#include <fnmatch.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/process/input_files.h"
#include "tools/snapctl/process/input_python.h"
#include "tools/snapctl/process/input_variables.h"
#include "tools/snapctl/process/shell_words.h"
#include "tools/snapctl/snapshot/metadata.h"

#define SCRIPT_MAX (64 * KIB)
#define SHELL_DEPTH_MAX 3

enum language {
    LANGUAGE_NONE,
    LANGUAGE_PYTHON,
    LANGUAGE_SHELL,
};

struct search {
    json_t *inputs, *programs;
    json_t *assigned; /* the variables that the command itself sets */
    struct python python;
    char folder[PATH_MAX]; /* that relative paths start from */
    unsigned shell_depth;
};

static void add_command(struct search *search, const json_t *words);

static bool is_any_of(const char *word, const char *patterns) {
    AUTO_FREE char *pattern = text_format("@(%s)", patterns);
    return fnmatch(pattern, word, FNM_EXTMATCH) == 0;
}

static mode_t type_of(const char *path) {
    struct stat status;
    return path && stat(path, &status) == 0 ? status.st_mode & S_IFMT : 0;
}

/* The kernel's, and those that each container gets anew. */
static bool is_of_instance(const char *path) {
    return !text_starts_with(path, "/dev/shm/") &&
           is_any_of(path, "/proc/*|/sys/*|/dev/*|/etc/hostname|/etc/hosts|/etc/resolv.conf|"
                           "/etc/machine-id|*/secrets/kubernetes.io/*");
}

/* The absolute path, if the word names something that exists and may be an input; or NULL. */
static char *locate(const struct search *search, const char *word) {
    AUTO_FREE char *joined =
        strchr("/~", *word) ? must(strdup(word)) : text_format("%s/%s", search->folder, word);
    char path[PATH_MAX];
    if (parse_path(joined, path) < 0 || !type_of(path) || is_same_file(path, "/proc/self/exe") ||
        is_of_instance(path))
        return NULL;
    return must(strdup(path));
}

static void add_shell_text(struct search *search, const char *text, const char *script_folder) {
    if (search->shell_depth == SHELL_DEPTH_MAX)
        return;
    AUTO_FREE char *folder = must(strdup(search->folder));
    search->shell_depth++;
    while (*text) {
        AUTO_JSON json_t *words = shell_next_command(&text, search->assigned, script_folder);
        add_command(search, words);
    }
    search->shell_depth--;
    COPY_TEXT(search->folder, folder);
}

static void add_script(struct search *search, const char *path, enum language language) {
    if (language == LANGUAGE_PYTHON) {
        python_add_script(&search->python, path);
    } else if (inputs_add_file(search->inputs, path, INPUT_CODE, NULL) &&
               language == LANGUAGE_SHELL) {
        AUTO_FREE char *text = source_read(path, SCRIPT_MAX);
        AUTO_FREE char *folder = must(strndup(path, strrchr(path, '/') - path));
        add_shell_text(search, text, folder);
    }
}

static char *locate_program(struct search *search, const char *word) {
    AUTO_FREE char *found = strchr(word, '/') ? NULL : program_find(word);
    AUTO_FREE char *path = found || strchr(word, '/') ? locate(search, found ?: word) : NULL;
    if (!is_executable(path))
        return NULL;
    if (found)
        json_put(search->programs, word, path_json(found));
    return TAKE(path);
}

/* Returns the language that it is an interpreter of. */
static enum language add_binary(struct search *search, const char *path) {
    (void)inputs_add_file(search->inputs, path, INPUT_CODE, NULL);
    if (!is_any_of(basename(path), "python*([0-9.t])"))
        return is_any_of(basename(path), "sh|bash|dash|zsh") ? LANGUAGE_SHELL : LANGUAGE_NONE;
    python_add_interpreter(&search->python, path);
    return LANGUAGE_PYTHON;
}

/* The same for a program that may be a script, whose first line then names its interpreter. */
static enum language add_program(struct search *search, const char *path) {
    AUTO_FREE char *line = source_read(path, PATH_MAX);
    /* pyenv's `python` is a script, which only passes its arguments on. */
    if (!text_starts_with(line, "#!") || text_starts_with(basename(path), "python"))
        return add_binary(search, path);
    *strchrnul(line, '\n') = '\0';
    enum language language = LANGUAGE_NONE;
    for (char *rest = line + 2, *word; !language && (word = strsep(&rest, " \t\r"));) {
        AUTO_FREE char *interpreter = locate_program(search, word);
        language = interpreter ? add_binary(search, interpreter) : LANGUAGE_NONE;
    }
    add_script(search, path, language);
    return LANGUAGE_NONE;
}

/* Folders that everything on a host uses. */
static bool is_common_folder(const char *path) {
    return is_any_of(path, "/|/tmp|/var/tmp|/dev|/dev/shm|/proc|/sys|/run|/etc|/usr|/var|/home") ||
           is_same_file(path, setting_get("HOME") ?: "/");
}

static bool add_path(struct search *search, const char *word, const char *variable,
                     bool takes_folder) {
    AUTO_FREE char *path = locate(search, word);
    if (!path)
        return false;
    if (type_of(path) == S_IFDIR && takes_folder && !is_common_folder(path))
        inputs_add_folder(search->inputs, path, INPUT_DATA, variable, NULL);
    else if (type_of(path) == S_IFREG && !variable && is_any_of(path, "*.py|*.sh"))
        add_script(search, path, is_any_of(path, "*.py") ? LANGUAGE_PYTHON : LANGUAGE_SHELL);
    else
        (void)inputs_add_file(search->inputs, path, INPUT_DATA, variable);
    if (is_any_of(path, "*/bin/activate")) {
        AUTO_FREE char *python = text_format("%.*spython", (int)(basename(path) - path), path);
        python_add_interpreter(&search->python, python);
    }
    return true;
}

/* A value may hold paths among other text: a list, NAME=PATH, @FILE, JSON or a URL. */
static void add_value(struct search *search, const char *value, const char *variable) {
    bool takes_folder = !variable || !variable_is_place(variable);
    if (add_path(search, value, variable, takes_folder))
        return;
    AUTO_FREE char *copy = must(strdup(value));
    for (char *rest = copy, *part; (part = strsep(&rest, ",:=@ \"'[]{}"));)
        if (strpbrk(part, "/.") && part[strspn(part, "/.")])
            (void)add_path(search, part, variable, takes_folder);
}

static void add_variable(struct search *search, const char *name, const char *value) {
    if (strcmp(name, "PYTHONPATH") != 0) {
        if (!input_label_is_output(name))
            add_value(search, value, name);
        return;
    }
    AUTO_FREE char *copy = must(strdup(value));
    for (char *rest = copy, *entry; (entry = strsep(&rest, ":"));) {
        AUTO_FREE char *path = locate(search, *entry ? entry : ".");
        if (path && !inputs_add_file(search->inputs, path, INPUT_CODE, name))
            python_add_search_path(&search->python, path);
    }
}

static void add_argument(struct search *search, const char *label, const char *value) {
    if (is_any_of(label, "cd|--chdir|--directory")) {
        AUTO_FREE char *path = locate(search, value);
        if (type_of(path) == S_IFDIR)
            COPY_TEXT(search->folder, path);
        return;
    }
    if (input_label_is_output(label))
        return;
    add_value(search, value, NULL);
    if (strcmp(label, "-m") == 0 || is_any_of(value, "+([A-Za-z0-9_.]):[A-Za-z_]*")) {
        python_add_folder(&search->python, search->folder);
        python_add_module(&search->python, value);
    }
}

static void add_assignment(struct search *search, const char *word) {
    AUTO_FREE char *name = must(strndup(word, strcspn(word, "=")));
    const char *value = word + strlen(name) + 1;
    (void)json_object_set_new_nocheck(search->assigned, name, json_string_nocheck(value));
    if (!isupper((unsigned char)*name)) {
        add_argument(search, name, value);
        return;
    }
    AUTO_FREE char *own = variable_is_ignored(name, NULL) ? NULL : variable_own_value(name, value);
    if (own)
        add_variable(search, name, own);
}

static void add_text(struct search *search, const char *text, enum language language) {
    if (language == LANGUAGE_SHELL) {
        add_shell_text(search, text, search->folder);
        return;
    }
    python_add_folder(&search->python, search->folder);
    python_add_imports(&search->python, text);
    add_value(search, text, NULL);
}

/* Any word may be a program, since wrappers such as `env` and `setpriv` come before the real one,
 * until Python has been named. */
static void add_command(struct search *search, const json_t *words) {
    enum language awaited = LANGUAGE_NONE; /* an interpreter has yet to get its script */
    bool past_programs = false;
    const char *label = "";
    for (size_t i = 0; i < json_array_size(words); i++) {
        const char *word = json_string_value(json_array_get(words, i));
        bool may_be_program = !past_programs && *word != '-' && !input_label_is_output(label);
        AUTO_FREE char *path = locate(search, word);
        AUTO_FREE char *program = may_be_program ? locate_program(search, word) : NULL;
        if (awaited && is_any_of(label, "-*([a-zA-Z])c")) {
            add_text(search, word, awaited);
            awaited = LANGUAGE_NONE;
        } else if (awaited && type_of(path) == S_IFREG && strcmp(label, "-m") != 0) {
            add_script(search, path, awaited);
            awaited = LANGUAGE_NONE;
        } else if (program && (i == 0 || !path || strchr(word, '/'))) {
            awaited = add_program(search, program);
            past_programs = awaited == LANGUAGE_PYTHON;
        } else if (!path && is_any_of(word, "+([-+.A-Za-z0-9_])=*")) {
            add_assignment(search, word);
        } else if (i > 0) {
            add_argument(search, label, word);
            awaited = strcmp(label, "-m") == 0 ? LANGUAGE_NONE : awaited;
        }
        bool is_label =
            (*word == '-' && !strchr(word, '=')) || (i == 0 && is_any_of(word, "cd|tee"));
        label = strcmp(word, "-C") == 0 && !past_programs ? "--chdir" : is_label ? word : "";
    }
}

json_t *inputs_search(char *const *words, json_t *variables, json_t *programs) {
    AUTO_JSON json_t *assigned = json_object(), *command = json_array();
    json_t *inputs = json_object();
    struct search search = {inputs, programs, assigned, .python = python_new(inputs)};
    (void)!getcwd(search.folder, sizeof search.folder);
    for (; *words; words++)
        json_add(command, json_string_nocheck(*words));
    add_command(&search, command);
    for (void *at = json_object_iter(variables); at; at = json_object_iter_next(variables, at))
        add_variable(&search, json_object_iter_key(at),
                     json_string_value(json_object_iter_value(at)));
    python_follow_imports(&search.python);
    python_free(&search.python);
    /* Apptainer describes its image here. */
    (void)inputs_add_file(inputs, "/.singularity.d/labels.json", INPUT_CODE, NULL);
    inputs_hash(inputs, "");
    return inputs;
}
