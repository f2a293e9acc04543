/* A restore runs as root, and goes to paths that the program's user chose. It does so as that user,
 * so that no link there can lead it to a file that the user could not have reached. */
#pragma once

#include <jansson.h>

#include "common/base/util.h"

/* Until the end of the block, this thread reaches files as the entry's "user" and "group". */
#define AS_OWNER_OF(entry) CLEANUP(owner_end) __attribute__((unused)) bool as_ = owner_begin(entry)

bool owner_begin(const json_t *entry);
void owner_end(const bool *begun);

/* Makes the folders that lead to the path, as far as it can. */
void make_parents(const char *path);
