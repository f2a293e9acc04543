/* What the program has that the log cannot rebuild. Any thread may call these. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/gpu/driver.h"
#include "common/protocol/protocol.h"

enum blocker {
#define BLOCKER(name, ...) BLOCKER_##name,
#include "shim/core/blocker_list.h"
#undef BLOCKER
    BLOCKER_KINDS,
};

/* Sets of what a reason rules out. */
enum blocked {
    BLOCKS_REPLAY = 1 << FEATURE_REPLAY,
    BLOCKS_DRIVER = 1 << FEATURE_DRIVER,
    BLOCKS_ENDING = BLOCKS_REPLAY | BLOCKS_DRIVER, /* the context must stay */
    BLOCKS_ENGINES = BLOCKS_REPLAY | BLOCKS_DRIVER | 1 << FEATURE_MEMORY,
    BLOCKS_SAVING =
        BLOCKS_REPLAY | 1 << FEATURE_SNAPSHOT, /* the context holds what we cannot read */
    BLOCKS_ALL_BUT_MEMORY = BLOCKS_SAVING | BLOCKS_DRIVER, /* and nor can the driver */
    BLOCKS_ALL = BLOCKS_ENGINES | BLOCKS_SAVING,
};

#define REASONS_SIZE 1024

/* For each feature, the sentences that rule it out, one a line. */
struct reasons {
    char against[FEATURE_COUNT][REASONS_SIZE];
};

__attribute__((format(printf, 3, 4))) void
reasons_add(struct reasons *reasons, enum blocked blocked, const char *format, ...);

/* Every line, once. */
void reasons_list(const struct reasons *reasons, char *ret_lines, size_t size);

/* The failure, which quotes the lines, for an operation that they rule out. */
int reasons_refuse(const char *lines, const char *what);

/* One that stands until it is removed as often as it was added, or its context ends. */
void blocker_add(enum blocker kind, uint64_t key, const char *call);
void blocker_remove(enum blocker kind, uint64_t key);
void blockers_remove_range(enum blocker kind, uint64_t start, uint64_t size);
void blockers_end_context(CUcontext context);

/* One that stands for good. */
void blocker_note(enum blocker kind, const char *detail);

bool blocker_is_live(enum blocker kind);

/* Gives each live one's key, oldest first, and the context that was current when it was added. */
typedef int blocker_visitor(uint64_t key, CUcontext context, void *argument);
int blockers_visit(enum blocker kind, blocker_visitor *visit, void *argument);

void blockers_describe(struct reasons *reasons);
