/* What the program has that the log cannot rebuild. Any thread may call these. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/gpu/driver.h"

enum obstacle {
    OBSTACLE_MANAGED,
    OBSTACLE_POOL_BLOCK,
    OBSTACLE_VMM_HANDLE,
    OBSTACLE_VMM_MAPPING,
    OBSTACLE_ARRAY,
    OBSTACLE_IMPORTED,
    OBSTACLE_OUTSIDE_ARENA,
    OBSTACLE_GRAPH_MEMORY,
    OBSTACLE_UNSAVED_CALL,
    OBSTACLE_NO_MEMORY,
    OBSTACLE_UNSEEN_OBJECT,
    OBSTACLE_SHARED,
    OBSTACLE_POOL,
    OBSTACLE_GRAPH,
    OBSTACLE_GRAPH_EXEC,
    OBSTACLE_TEXTURE,
    OBSTACLE_SURFACE,
    OBSTACLE_LINKER,
    OBSTACLE_UNLOGGED_CALL,
    OBSTACLE_NEWER_CALL,
    OBSTACLE_UNWRAPPED,
    OBSTACLE_KINDS,
};

/* What a reason can rule out: an engine, or a snapshot that holds all of device memory. */
enum means {
    MEANS_REPLAY,
    MEANS_DRIVER,
    MEANS_MEMORY,
    MEANS_SNAPSHOT,
    MEANS_COUNT,
};

/* Sets of those. Every reason rules replay out. */
enum bars {
    BARS_REPLAY = 1 << MEANS_REPLAY,
    BARS_ENGINES = BARS_REPLAY | 1 << MEANS_DRIVER | 1 << MEANS_MEMORY,
    BARS_SAVING = BARS_REPLAY | 1 << MEANS_SNAPSHOT, /* the context holds what we cannot read */
    BARS_ALL_BUT_DRIVER = BARS_SAVING | 1 << MEANS_MEMORY, /* memory that we do not back */
    BARS_ALL = BARS_ENGINES | BARS_SAVING,
};

#define REASONS_SIZE 1024

/* For each means, the sentences that rule it out, one a line. */
struct reasons {
    char against[MEANS_COUNT][REASONS_SIZE];
};

__attribute__((format(printf, 3, 4))) void reasons_add(struct reasons *reasons, enum bars bars,
                                                       const char *format, ...);

/* The failure, which quotes the lines, for an operation that they rule out. */
int reasons_refuse(const char *lines, const char *what);

/* One that stands until it is removed as often as it was added, or its context ends. */
void obstacle_add(enum obstacle kind, uint64_t key, const char *call);
void obstacle_remove(enum obstacle kind, uint64_t key);
void obstacles_remove_range(enum obstacle kind, uint64_t start, uint64_t size);
void obstacles_end_context(CUcontext context);

/* One that stands for good. */
void obstacle_note(enum obstacle kind, const char *detail);

void obstacles_describe(struct reasons *reasons);
