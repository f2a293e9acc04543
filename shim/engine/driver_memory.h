/* Managed memory and arrays. Only the driver can make them, so they lie outside the arena and stay
 * with their context. A snapshot copies their bytes out. The gate is closed. */
#pragma once

#include "common/object_log/records.h"
#include "common/store/writer.h"
#include "shim/objects/object.h"

/* Start from {0}. Each level of a mipmapped array counts as one. */
struct outliers {
    struct outlier {
        struct record record;
        CUcontext context;
        CUarray array;
    } * items;
    size_t count, capacity;
};

bool outliers_exist(void);

/* Refuses an array whose bytes cannot be read. */
int outliers_list(struct outliers *outliers);
void outliers_free(struct outliers *outliers);

/* Sets the content of each record. */
int outliers_save(struct store_writer *writer, struct outliers *outliers);

/* Gives each the content that it has in the log, and checks that. Refuses unless the log has just
 * these. */
int outliers_match(struct snapshot *snapshot, const struct log *log, struct outliers *outliers);
int outliers_load(struct snapshot *snapshot, const struct outliers *outliers);

/* Moves what it can of managed memory to the host. The pages come back as they are used. */
void managed_evict(void);
