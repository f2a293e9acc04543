/* snapctl runs as root, and goes to paths that the program's user chose. It does so as that user,
 * so that no link there can lead it to a file that the user could not have reached. */
#pragma once

#include <jansson.h>
#include <sys/stat.h>

#include "tools/snapctl/base/procfs.h"

/* Adds the process's "user", "group" and "groups" to an entry, and the file's "device" and "inode"
 * unless `file` is NULL. */
void owner_describe(const struct process *process, const struct statx *file, json_t *entry);

/* Whether the process is not root's, and its user could make that path of its lead elsewhere. */
bool owner_can_swap(const struct process *process, const char *path);

/* Whether its user lacks those rights to the path, and only a sticky folder keeps it from swapping
 * that. So it was given what is there, as a working directory is by `sudo -u`. */
bool owner_needs_sticky(const struct process *process, const char *path, int rights);

/* Until the end of the block, this thread reaches files as the entry's user. */
#define AS_OWNER_OF(entry)                                                                         \
    CLEANUP(owner_end) __attribute__((unused)) struct own_groups as_ = owner_begin(entry)

struct own_groups {
    gid_t *ids;
    int count;
};

struct own_groups owner_begin(const json_t *entry);
void owner_end(const struct own_groups *groups);

/* open(), as the entry's user. Root may have opened a file for a program that could not, and then
 * only that very file will do. */
int owner_open(const json_t *entry, const char *path, int flags);
