/* Chunks that have been copied into spare device memory, to be stored while the program runs. */
#pragma once

#include "shim/engine/workspaces.h"

/* Start from {0}. There is one at a time. */
struct staging_copy {
    struct chunk_list parts[DEVICES_MAX]; /* the copies, and their own hashes */
};

/* Whether the task may borrow device memory at all. */
bool staging_copy_is_allowed(const struct task *task);

/* Copies as many of the first chunks as there is memory to spare for. The gate is closed. */
int staging_copy_fill(struct staging_copy *staging_copy, struct workspace *workspace,
                      const struct chunk_list *chunks);

/* The store has been told of them. */
int staging_copy_write(struct staging_copy *staging_copy, struct task *task);

void staging_copy_free(struct staging_copy *staging_copy);
