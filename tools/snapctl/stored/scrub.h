/* Rehashes all that a snapshot's log refers to. */
#pragma once

#include "tools/snapctl/stored/stored.h"

/* A run of a record's content that cannot be read back as it was saved. */
struct damage {
    const struct record *record;
    uint64_t offset, size;
    char *cause; /* of its first chunk */
};

/* Start from {0}, and free it whatever the result. */
struct scrub {
    struct damage *damages;
    size_t count, capacity;
    uint64_t read_bytes;
};

/* Reads each distinct chunk once, in parallel. Damage is a finding, not a failure. */
int scrub_run(const struct stored *stored, struct scrub *scrub);
void scrub_free(struct scrub *scrub);
