/* Keeps what has been written to a file since the dump, when a copy needs the file as it was. What
 * is set aside goes beside the file, with its mode and its owner, and a warning names it. `owner`
 * is the file's entry, for permissions.h. Each returns -1 and sets errno if it fails. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* Whether any process has it open for writing. */
bool path_is_being_written(const json_t *owner, const char *path);

/* Renames it. */
int set_aside_file(const json_t *owner, const char *path);

/* Cuts it back to the size, so that it stays the same file. Sets *ret_name, if that is not NULL, to
 * where the rest is, for the caller to free. */
int set_aside_tail(const json_t *owner, const char *path, uint64_t size, char **ret_name);

/* Opens a new, empty file for a copy to write in its place. */
int set_aside_open_copy(const json_t *owner, const char *path);

/* The same, with the file's first bytes. */
int set_aside_copy(const json_t *owner, const char *path, uint64_t size);
