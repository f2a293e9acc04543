/* Lists a folder. */
#pragma once

#include <dirent.h>
#include <fcntl.h>

#include "common/base/util.h"

#define AUTO_LISTING CLEANUP(listing_free)

struct listing {
    int fd;                  /* the folder */
    int count;               /* or a negative errno, so that a loop takes it for empty */
    struct dirent **entries; /* without "." and "..", and sorted with 9 before 10 */
};

struct listing listing_read(int parent, const char *path);
void listing_free(struct listing *listing);
