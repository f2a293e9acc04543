/* Rehashes all that a snapshot's log and metadata refer to. */
#pragma once

#include "tools/snapctl/snapshot/open.h"

/* A run of a record's content that cannot be read back as it was saved. */
struct damage {
    const struct record *record;
    uint64_t pid; /* 0 unless it is an `other`'s */
    uint64_t offset, size;
    char *cause; /* of its first chunk */
};

/* One of the metadata's blobs, as a record with no type, named for its part; or a record of a
 * process other than the first. */
struct other {
    struct record record;
    uint64_t pid;
};

/* Start from {0}, and free it whatever the result. */
struct scrub {
    struct damage *damages;
    size_t count, capacity;
    uint64_t read_bytes;
    struct other *others;
    size_t other_count, other_capacity;
};

/* Reads each distinct chunk once, in parallel. Damage is a finding, not a failure. */
int scrub_run(const struct stored *stored, struct scrub *scrub);
void scrub_free(struct scrub *scrub);
