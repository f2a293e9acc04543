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
    OBSTACLE_UNSAVED_CALL,
    OBSTACLE_UNSEEN_OBJECT,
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

/* Sentences, one a line. */
struct reasons {
    char text[1024];
    bool spoil_snapshot; /* a snapshot would miss device memory; otherwise only replay is out */
};

__attribute__((format(printf, 3, 4))) void
reasons_add(struct reasons *reasons, bool spoils_snapshot, const char *format, ...);

/* The failure, which quotes the reasons, for an operation that they rule out. */
int reasons_refuse(const struct reasons *reasons, const char *what);

/* One that stands until it is removed as often as it was added, or its context ends. */
void obstacle_add(enum obstacle kind, uint64_t key, const char *call);
void obstacle_remove(enum obstacle kind, uint64_t key);
void obstacles_remove_range(enum obstacle kind, uint64_t start, uint64_t size);
void obstacles_end_context(CUcontext context);

/* One that stands for good. */
void obstacle_note(enum obstacle kind, const char *detail);

void obstacles_describe(struct reasons *reasons);
