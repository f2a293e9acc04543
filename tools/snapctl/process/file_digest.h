/* Tells whether files are what they were: quickly by their identity, and else by their contents. */
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include "common/base/chunk.h"

/* Changes whenever the file is replaced or written, unless that is through a mapping. */
struct identity {
    char text[112];
};
struct identity identity_of(const struct statx *status);

struct digest_job {
    const char *path;
    uint64_t size; /* of the part to hash, from the start */
    char digest[33];
    int error; /* an errno; ENODATA if the file is shorter */
};

/* Hashes them all, with large files shared among threads. */
void digests_take(struct digest_job *jobs, size_t count);
