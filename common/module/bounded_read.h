/* Bounded reads from an image, wherever it is. */
#pragma once

#include "common/base/failure.h"
#include "common/module/image.h"

#define fail_malformed(what) fail(OUTCOME_REFUSED, "a module image is malformed: %s", what)

static inline struct image_source source_in_memory(const void *bytes, uint64_t size) {
    return (struct image_source){.bytes = bytes, .fd = -1, .size = size};
}

int bounded_slice(const struct image_source *source, uint64_t offset, uint64_t size,
                  struct image_source *ret_slice);

int bounded_read(const struct image_source *source, uint64_t offset, uint64_t size, void *buffer);

/* Stores at *ret_pointer a copy for the caller to free, aligned and followed by a NUL. */
int bounded_copy(const struct image_source *source, uint64_t offset, uint64_t size,
                 void *ret_pointer);
