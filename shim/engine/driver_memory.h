/* Managed memory and arrays. Only the driver can make them, so they lie outside the arena and stay
 * with their context. A snapshot copies their bytes out. The gate is closed. */
#pragma once

#include "common/object_log/records.h"
#include "common/store/writer.h"
#include "shim/objects/object.h"

/* Start from {0}. Each level of a mipmapped array counts as one. */
struct driver_memory {
    struct driver_block {
        struct record record;
        CUcontext context;
        CUarray array;
    } * items;
    size_t count, capacity;
};

bool driver_memory_exist(void);

/* Refuses an array whose bytes cannot be read. */
int driver_memory_list(struct driver_memory *driver_memory);
void driver_memory_free(struct driver_memory *driver_memory);

/* Sets the content of each record. */
int driver_memory_save(struct store_writer *writer, struct driver_memory *driver_memory);

/* Gives each the content that it has in the log, and checks that. Refuses unless the log has just
 * these. */
int driver_memory_match(struct snapshot *snapshot, const struct log *log,
                        struct driver_memory *driver_memory);
int driver_memory_load(struct snapshot *snapshot, const struct driver_memory *driver_memory);

/* Moves what it can of managed memory to the host. The pages come back as they are used. */
void managed_evict(void);
