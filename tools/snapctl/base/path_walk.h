/* Tells how far root may follow a path on behalf of users, who could swap any part that they may
 * write for a link. CRIU's plugin has this file too. */
#pragma once

#include "tools/snapctl/base/caller.h"

struct path_walk {
    int folder; /* the last that none of them could have swapped; -1 if even the first is lost */
    char rest[PATH_MAX];            /* the path from there */
    const struct credentials *user; /* the first who could swap that; NULL if none could */
};

/* `folder` and `path` are as for openat(). There must be a user. The caller closes the folder.
 * A sticky folder keeps another's entry in place, but the name may have been a user's own at the
 * dump. So that counts only with `trusts_sticky`. */
void path_walk(int folder, const char *path, const struct credentials *users, size_t count,
               bool trusts_sticky, struct path_walk *ret_walk);
