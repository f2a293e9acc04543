/* Tells whether files are what they were: quickly by their identity, and else by their contents. */
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include "common/base/chunk.h"

/* Changes whenever the file is replaced or written, unless that is through a mapping. */
struct identity {
    char text[112];
};
struct identity file_identity(const struct statx *status);

#define DIGEST_SIZE 33

struct digest_job {
    const char *path;
    uint64_t size; /* of the part to hash, from the start */
    bool shared;   /* written through a mapping, so its identity proves nothing */
    char *digest;  /* gets DIGEST_SIZE bytes, unless there is an error */
    int error;     /* an errno; ENODATA if the file is shorter */
};

/* Hashes those with a path, on many threads. Digests are remembered by identity and length, so no
 * file is read twice. For one thread at a time. */
void file_digests_take(struct digest_job *jobs, size_t count);
void file_digest_remember(const char *identity, uint64_t size, const char *digest);
