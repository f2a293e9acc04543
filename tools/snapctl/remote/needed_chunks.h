/* The chunks that a snapshot is made of. Its packs may hold many others, which are not to leave. */
#pragma once

#include "common/store/reader.h"

/* Start from {0}, and free it whatever the result. Each distinct chunk but that of zeros is in
 * `index.locations` once, in the order of its first use. Its `pack` numbers the blob of that use.
 */
struct needs {
    struct index index;
    uint32_t blob_count;
};

int needs_find(struct snapshot *snapshot, struct needs *needs);
void needs_free(struct needs *needs);
