/* Memory that lasts for one call, for translated copies of the program's arguments. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct scratch {
    bool exhausted; /* an allocation failed, so the call must */
    size_t used;
    struct scratch_block *blocks;
    struct scratch_patch *patches;
    _Alignas(16) unsigned char buffer[512];
};

static inline void scratch_start(struct scratch *scratch) {
    scratch->exhausted = false;
    scratch->used = 0;
    scratch->blocks = NULL;
    scratch->patches = NULL;
}

void scratch_release(struct scratch *scratch);

static inline void scratch_end(struct scratch *scratch) {
    if (scratch->blocks || scratch->patches)
        scratch_release(scratch);
}

/* Returns NULL if there is no memory. */
void *scratch_copy(struct scratch *scratch, const void *source, size_t size);

/* Sets a pointer-sized field until the call ends. The field may be the program's own. */
void scratch_set(struct scratch *scratch, void *field, uint64_t value);
