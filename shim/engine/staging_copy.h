/* Chunks that have been copied into spare device memory, to be stored while the program runs. */
#pragma once

#include "shim/engine/workspaces.h"

/* For each GPU, the copies and their own hashes. They belong to the task that has the turn. */
extern struct chunk_list staging_copy[DEVICES_MAX];

/* Whether the task may borrow device memory at all. */
bool staging_copy_is_allowed(const struct task *task);

/* Copies as many of the first chunks as there is memory to spare for. The gate is closed. */
gpu_work staging_copy_fill;

/* The store has been told of them. */
int staging_copy_write(struct task *task);

void staging_copy_free(void);
