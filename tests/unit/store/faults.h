/* Counts the store's writes and syncs, and makes them fail. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

extern struct faults {
    atomic_int writes, syncs, pack_syncs;
    int failing_write, failing_sync; /* the number of the call that fails, from 1; 0 for none */
    uint64_t free_bytes;             /* what the disk says that it has; 0 for the truth */
    uint64_t write_delay_ns;         /* of each write that goes straight to the disk */
} faults;
