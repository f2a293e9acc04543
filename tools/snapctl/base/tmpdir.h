/* A private folder that lasts for one dump or restore. */
#pragma once

#include <stdint.h>

#define TMPDIR_INIT                                                                                \
    { .fd = -1 }

struct tmpdir {
    int fd;
    char *path; /* NULL for one that is in memory */
};

/* For CRIU's image. If memory has room for so many bytes, it is a tmpfs that is mounted nowhere,
 * and so ends with its last descriptor. Otherwise it is in /var/tmp. */
int tmpdir_open(struct tmpdir *tmpdir, uint64_t bytes);

/* Deletes those that this user's killed commands left in `parent` over an hour ago. */
void tmpdir_sweep(const char *parent);

/* One inside `parent`, which it sweeps. */
int tmpdir_open_in(struct tmpdir *tmpdir, const char *parent);

void tmpdir_close(struct tmpdir *tmpdir);
