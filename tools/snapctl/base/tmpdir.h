/* A private folder that lasts for one dump or restore. */
#pragma once

#include <stdint.h>

#define SCRATCH_INIT                                                                               \
    { .fd = -1 }

struct scratch {
    int fd;
    char *path; /* NULL for one that is in memory */
};

/* For CRIU's image. If memory has room for so many bytes, it is a tmpfs that is mounted nowhere,
 * and so ends with its last descriptor. Otherwise it is in /var/tmp. */
int scratch_open(struct scratch *scratch, uint64_t bytes);

/* Deletes those that this user's killed commands left in `parent` over an hour ago. */
void scratch_sweep(const char *parent);

/* One inside `parent`, which it sweeps. */
int scratch_open_in(struct scratch *scratch, const char *parent);

void scratch_close(struct scratch *scratch);
