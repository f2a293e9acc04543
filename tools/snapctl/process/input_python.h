/* A Python program's inputs: the installed packages, and its own modules. It starts no Python. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/process/tree.h"

/* The first two are objects, of which only the keys count. */
struct python {
    json_t *folders; /* where its own modules are sought */
    json_t *modules; /* the top-level names that it imports */
    json_t *inputs;  /* borrowed */
};

struct python python_new(json_t *inputs);
void python_free(struct python *python);

/* Each takes an absolute path. */
void python_add_interpreter(struct python *python, const char *path);
void python_add_script(struct python *python, const char *path);
void python_add_folder(struct python *python, const char *path);      /* of its own modules */
void python_add_search_path(struct python *python, const char *path); /* which may have packages */

/* The name at the start of such as "app.main:server". */
void python_add_module(struct python *python, const char *text);

void python_add_imports(struct python *python, const char *source);

/* Adds the modules that the folders have, and those that they import in turn. */
void python_follow_imports(struct python *python);

/* At a dump: adds the packages of each folder from which the tree has loaded an extension. A
 * launcher such as pyenv's or conda's hides that until the program runs. */
void python_add_loaded(json_t *inputs, const struct tree *tree, uint64_t start_ns);

/* The start of a regular file, as text that the caller frees; empty if it cannot be read. */
char *source_read(const char *path, size_t size_max);
