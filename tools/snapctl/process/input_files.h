/* The files and folders that a program started from, as a JSON object with an entry for each
 * absolute path. Small files go by their hashes, and large ones by size and time.
 *
 * An entry has a "kind", and then a folder's "names", or a file's "size", "modified_ns", "identity"
 * and "digest". */
#pragma once

#include <jansson.h>

#include "tools/snapctl/process/tree.h"

enum input_kind {
    INPUT_DATA,     /* which the program may turn out to write */
    INPUT_CODE,     /* which it is taken never to write */
    INPUT_PACKAGES, /* a folder of installed Python packages */
};

/* Whether the name of an option or a variable, such as --log-dir, says that it is for output. */
bool input_label_is_output(const char *label);

/* Adds a regular file, and returns whether it is one and is new. `variable` names it, or is NULL.
 */
bool inputs_add_file(json_t *inputs, const char *path, enum input_kind kind, const char *variable);

/* Adds a bounded part of a folder, from the top down: all its data, or its Python sources. One that
 * a variable names must be small, or it is left out. Appends the new files to `added`, or NULL. */
void inputs_add_folder(json_t *inputs, const char *path, enum input_kind kind, const char *variable,
                       json_t *added);

/* Adds the packages in a folder, which need not exist, below `root`, which is "" for our own. Those
 * that came after `start_ns` are left out, and so count as changes. */
void inputs_add_packages(json_t *inputs, const char *root, const char *path, uint64_t start_ns);

/* Hashes the small files that have been added. */
void inputs_hash(json_t *inputs, const char *root);

/* At a dump: takes out what the program has proved to write. A job's data is its own to change. */
void inputs_drop_outputs(json_t *inputs, const struct tree *tree, bool is_job);

/* Appends a phrase to `changes` for each that differs now, unless a pattern in `ignored` matches
 * its path, its name or its variable. */
void inputs_compare(json_t *inputs, const json_t *ignored, json_t *changes);
