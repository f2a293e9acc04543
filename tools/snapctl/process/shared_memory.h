/* Clones have the same pids and the same names for their blocks, so only the first uses the host's
 * /dev/shm. Each later one gets its own. */
#pragma once

#include "tools/snapctl/process/file_record.h"

#define SHARED_MEMORY_FOLDER "/dev/shm"

/* The calling thread is in the copy's mount namespace. While *ret_claim is open, the host's counts
 * as taken for that dump. It may be -1. */
int shared_memory_restore(const char *id, const struct files *files, int *ret_claim);
