/* The names that cuda.h gives to numbers. */
#pragma once

#include <stdint.h>

enum cuda_name_set {
    SYMBOLS_CONTEXT_FLAGS,
    SYMBOLS_STREAM_FLAGS,
    SYMBOLS_EVENT_FLAGS,
    SYMBOLS_PINNED_FLAGS,
    SYMBOLS_REGISTERED_FLAGS,
    SYMBOLS_LIMIT,
    SYMBOLS_CACHE_CONFIG,
    SYMBOLS_SHARED_CONFIG,
    SYMBOLS_FUNCTION_ATTRIBUTE,
    SYMBOLS_STREAM_ATTRIBUTE,
    SYMBOLS_JIT_OPTION,
};

/* Used in place, like size_text(). */
struct cuda_name {
    char text[320];
};

/* The value's name, or for flags their names joined by " | ". What has no name stays a number. */
struct cuda_name cuda_name(enum cuda_name_set set, uint64_t value);
