/* Runs rclone, which never outlives snapctl, and is given up on when it makes no progress. */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>

#include "tools/snapctl/remote/address.h"

struct rclone {
    char program[PATH_MAX];
    const struct remote_address *address;
    uint64_t timeout_ms;
    atomic_bool is_cancelled; /* by another thread */
};

/* Where one run lies in a progress bar. */
struct gauge {
    const char *label;
    uint64_t start_bytes, total_bytes; /* a total of 0 shows no bar */
};

/* `words` ends with NULL. Sets *ret_output, unless that is NULL, for the caller to free. A folder
 * that is not there is OUTCOME_MISSING, a server that does not answer OUTCOME_RETRY, and a file
 * that cannot be decrypted OUTCOME_DAMAGED. */
int rclone_run(const struct rclone *rclone, const char *const *words, struct gauge gauge,
               char **ret_output);
