/* Private temporary folders. The owner of one holds a lock in it, so that a later command can
 * delete what a killed one has left. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define SCRATCH_PREFIX "gpusnap-scratch-"

#define TMPDIR_INIT                                                                                \
    { .fd = -1, .lock = -1 }

struct tmpdir {
    int fd, lock;
    char *path; /* NULL for one that is in memory */
    bool lasts; /* it stays when it is closed */
};

/* A scratch folder for CRIU's image. If memory has room for so many bytes, it is a tmpfs that is
 * mounted nowhere, and so ends with its last descriptor. Otherwise it is in /var/tmp. */
int tmpdir_open(struct tmpdir *tmpdir, uint64_t bytes);

/* Deletes those that killed commands have left in /var/tmp, as tmpdir_open() does first. */
void tmpdir_sweep_images(void);

/* A scratch folder inside `parent`, which it first sweeps of those that are over an hour old. */
int tmpdir_open_in(struct tmpdir *tmpdir, const char *parent);
void tmpdir_sweep_scratch(const char *parent);

/* One whose name is the prefix and six random characters. */
int tmpdir_make(struct tmpdir *tmpdir, const char *parent, const char *prefix);

/* Takes the one at its `path`, which it may have to make. Returns 0 or a negative errno:
 * -EWOULDBLOCK if another has it, and -ENOENT if it was swept meanwhile. */
int tmpdir_claim(struct tmpdir *tmpdir);

/* Deletes this user's abandoned ones that match the pattern, once they are so old. */
void tmpdir_sweep(const char *parent, const char *pattern, unsigned age_s);

void tmpdir_close(struct tmpdir *tmpdir);
