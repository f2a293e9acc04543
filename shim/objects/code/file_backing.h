/* Finds the file behind read-only memory, so that its bytes need not be copied. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct backing_file;

/* Returns NULL unless all the bytes lie, unmodified, in one read-only mapping of a file that can be
 * opened. Ranges in the same file share one descriptor. */
struct backing_file *backing_file_find(const void *bytes, size_t size, uint64_t *ret_offset);
void backing_file_release(struct backing_file *file);

/* Returns its descriptor, or a refusal if the file has changed since it was found. */
int backing_file_fd(const struct backing_file *file);

/* A copy's files have the contents that they had at the dump, but may have other inodes and times.
 */
void backing_files_before_dump(void);
void backing_files_in_copy(void);
