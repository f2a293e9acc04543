/* What the program has that the log cannot rebuild. Any thread may call these. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/gpu/driver.h"
#include "common/protocol/protocol.h"

enum obstacle {
#define OBSTACLE(name, ...) OBSTACLE_##name,
#include "shim/core/blocker_list.h"
#undef OBSTACLE
    OBSTACLE_KINDS,
};

/* Sets of what a reason rules out. */
enum bars {
    BARS_REPLAY = 1 << MEANS_REPLAY,
    BARS_DRIVER = 1 << MEANS_DRIVER,
    BARS_ENDING = BARS_REPLAY | BARS_DRIVER, /* the context must stay */
    BARS_ENGINES = BARS_REPLAY | BARS_DRIVER | 1 << MEANS_MEMORY,
    BARS_SAVING = BARS_REPLAY | 1 << MEANS_SNAPSHOT, /* the context holds what we cannot read */
    BARS_ALL_BUT_MEMORY = BARS_SAVING | BARS_DRIVER, /* and nor can the driver */
    BARS_ALL = BARS_ENGINES | BARS_SAVING,
};

#define REASONS_SIZE 1024

/* For each means, the sentences that rule it out, one a line. */
struct reasons {
    char against[MEANS_COUNT][REASONS_SIZE];
};

__attribute__((format(printf, 3, 4))) void reasons_add(struct reasons *reasons, enum bars bars,
                                                       const char *format, ...);

/* Every line, once. */
void reasons_list(const struct reasons *reasons, char *ret_lines, size_t size);

/* The failure, which quotes the lines, for an operation that they rule out. */
int reasons_refuse(const char *lines, const char *what);

/* One that stands until it is removed as often as it was added, or its context ends. */
void obstacle_add(enum obstacle kind, uint64_t key, const char *call);
void obstacle_remove(enum obstacle kind, uint64_t key);
void obstacles_remove_range(enum obstacle kind, uint64_t start, uint64_t size);
void obstacles_end_context(CUcontext context);

/* One that stands for good. */
void obstacle_note(enum obstacle kind, const char *detail);

bool obstacle_is_live(enum obstacle kind);

/* Gives each live one's key, oldest first, and the context that was current when it was added. */
typedef int obstacle_visitor(uint64_t key, CUcontext context, void *argument);
int obstacles_visit(enum obstacle kind, obstacle_visitor *visit, void *argument);

void obstacles_describe(struct reasons *reasons);
