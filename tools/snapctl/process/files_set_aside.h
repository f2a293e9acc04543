/* A copy takes up a file as it was at the dump. What has been written to it since goes to a file
 * beside it, with a warning. These act as the entry's user, and return -1 with errno set. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* `fd` is open for reading only. A shared mapping counts too. */
bool file_is_being_written(int fd);

int aside_move(const json_t *entry, const char *path);

/* Moves what lies past `size` out of a file, which is open twice. */
int aside_cut(const json_t *entry, const char *path, int reading, int writing, uint64_t size);

/* Leaves the file to whoever writes to it, and returns a new one with its first bytes. */
int aside_fork(const json_t *entry, const char *path, int reading, uint64_t size);
