/* A copy takes up a file as it was at the dump. What has been written to it since goes to a file
 * beside it, with a warning. These act as the owner (see as_user.h), and return -1 with errno set.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* `fd` is open for reading only. A shared mapping counts too. */
bool file_is_being_written(int fd);

int set_aside_file(const json_t *owner, const char *path);

/* Moves what lies past `size` out of a file, which is open twice. */
int set_aside_tail(const json_t *owner, const char *path, int reading, int writing, uint64_t size);

/* Leaves the file to whoever writes to it, and returns a new one with its first bytes. */
int set_aside_copy(const json_t *owner, const char *path, int reading, uint64_t size);
