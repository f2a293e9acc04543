/* The chunks that a snapshot is made of. Its packs may hold many others, which are not to leave. */
#pragma once

#include "common/store/reader.h"

/* Start from {0}, and free `index` whatever the result. Each distinct chunk but that of zeros is in
 * `index.locations` once, in the order in which a restore needs them: device memory last. Its
 * `pack` numbers the first blob that has it. */
struct referenced_chunks {
    struct snapshot *snapshot;
    struct index index;
    uint32_t blob_count;
};

int referenced_chunks_find(struct snapshot *snapshot, struct referenced_chunks *needs);
