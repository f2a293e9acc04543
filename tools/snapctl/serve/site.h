/* What all the models of one serve have in common. */
#pragma once

#include <limits.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/remote/stream.h"

struct site {
    char store[PATH_MAX];     /* of the dumps, which may be an agent's */
    char own_store[PATH_MAX]; /* that copies are suspended into; the same, without an agent */
    char pool[POOL_NAME_SIZE];
    struct stream *stream;  /* of --from, or NULL */
    bool has_many;          /* so a message names its model */
    uint64_t store_changes; /* counts up whenever a name may have come to mean another dump */
};
