/* Finds how the memory of one snapshot differs from that of another. */
#pragma once

#include "tools/snapctl/snapshot/memory_chart.h"
#include "tools/snapctl/snapshot/open.h"

enum change_kind {
    CHANGE_ADDED,
    CHANGE_REMOVED,
    CHANGE_RESIZED,
    CHANGE_CHANGED,
    CHANGE_KIND_COUNT,
};

struct change {
    enum change_kind kind;
    struct block block; /* as it is afterwards, unless it was removed */
    uint64_t old_size;
    /* The block's part of each chunk in which its own bytes differ, and all that it grew by. */
    uint64_t changed_bytes;
};

/* Start from {0}, and free `items` whatever the result. */
struct changes {
    struct change *items;
    size_t count, capacity;
    uint64_t changed_bytes;
};

/* Compares the blocks of one type. Reads only those chunks that differ and that a block shares.
 * Appends the second snapshot's blocks to the map, unless that is NULL. */
int compare_blocks(const struct stored *before, const struct stored *after, enum record_type type,
                   struct map *map, struct changes *changes);

/* Appends them with nothing to compare them with, so all that is not zero is shaded as changed. */
int compare_with_nothing(const struct stored *stored, enum record_type type, struct map *map);
