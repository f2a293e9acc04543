#include "shim/core/call_scratch.h"

#include "common/base/util.h"

struct scratch_block {
    struct scratch_block *next;
    _Alignas(16) unsigned char bytes[];
};

struct scratch_patch {
    struct scratch_patch *next;
    void *field;
    uint64_t original;
};

HOT void *scratch_copy(struct scratch *scratch, const void *source, size_t size) {
    if (size <= sizeof scratch->buffer - scratch->used) {
        void *copy = scratch->buffer + scratch->used;
        scratch->used += round_up(size, 16);
        return memcpy(copy, source, size);
    }
    struct scratch_block *block = malloc(sizeof *block + size);
    if (!block) {
        scratch->exhausted = true;
        return NULL;
    }
    block->next = scratch->blocks;
    scratch->blocks = block;
    return memcpy(block->bytes, source, size);
}

void scratch_set(struct scratch *scratch, void *field, uint64_t value) {
    struct scratch_patch patch = {.next = scratch->patches, .field = field};
    memcpy(&patch.original, field, sizeof value);
    if (patch.original == value)
        return;
    struct scratch_patch *kept = scratch_copy(scratch, &patch, sizeof patch);
    if (kept) {
        scratch->patches = kept;
        memcpy(field, &value, sizeof value);
    }
}

void scratch_release(struct scratch *scratch) {
    for (const struct scratch_patch *patch = scratch->patches; patch; patch = patch->next)
        memcpy(patch->field, &patch->original, sizeof patch->original);
    for (struct scratch_block *block = scratch->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
}
