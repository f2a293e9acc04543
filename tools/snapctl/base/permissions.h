/* Makes a file again with the mode and the owner that it had, and likewise each folder that leads
 * to it. The entries are those of as_user.h. */
#pragma once

#include "tools/snapctl/base/as_user.h"

/* Adds "permissions" to an entry: those of each folder on the way to the path, as the process sees
 * them, and then those of the file. Each is a mode, a user and a group. */
void permissions_describe(const struct process *process, const char *path, const struct statx *file,
                          json_t *entry);

/* Gives an open file the entry's own. */
void permissions_apply(const json_t *entry, int fd);

/* The folder of a path. While it is open, this thread has the rights to make things in it. */
struct parent {
    int fd;
    const char *name; /* the last part of the path */
    struct own_groups groups;
};

#define AUTO_PARENT CLEANUP(parent_close)

/* Makes the folders that are missing. If it cannot, whatever is then tried fails. */
struct parent parent_open(const json_t *entry, const char *path);
void parent_close(struct parent *parent);

/* Refuses if not even root could write a file at the path, or make one there. */
int path_check_writable(const char *path);

/* Makes a folder or a FIFO, or with `link` a symbolic link. Returns -1 and sets errno if it cannot,
 * and there is nothing of that name. */
int make_node(const json_t *entry, const char *path, mode_t type, const char *link);

/* As owner_open(), but a file that is missing is made, empty. */
int open_or_make(const json_t *entry, const char *path, int flags);
