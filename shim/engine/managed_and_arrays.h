/* Managed memory and arrays. Only the driver can make them, so they lie outside the arena and stay
 * with their context. A snapshot copies their bytes out. The gate is closed. */
#pragma once

#include "common/object_log/records.h"
#include "common/store/writer.h"
#include "shim/objects/object.h"

/* Start from {0}. Each level of a mipmapped array counts as one. */
struct managed_and_arrays {
    struct driver_block {
        struct record record;
        CUcontext context;
        CUarray array;
    } * items;
    size_t count, capacity;
};

bool managed_or_arrays_exist(void);

/* Refuses an array whose bytes cannot be read. */
int managed_and_arrays_list(struct managed_and_arrays *blocks);
void managed_and_arrays_free(struct managed_and_arrays *blocks);

/* Sets the content of each record. */
int managed_and_arrays_save(struct store_writer *writer, struct managed_and_arrays *blocks);

/* Gives each the content that it has in the log, and checks that. Refuses unless the log has just
 * these. */
int managed_and_arrays_match(struct snapshot *snapshot, const struct log *log,
                             struct managed_and_arrays *blocks);
int managed_and_arrays_load(struct snapshot *snapshot, const struct managed_and_arrays *blocks);

/* Moves what it can of managed memory to the host. The pages come back as they are used. */
void managed_evict(void);
