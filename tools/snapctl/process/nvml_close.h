/* The processes that hold the GPU through NVML alone. See common/protocol/nvml_close_request.h. */
#pragma once

#include "tools/snapctl/process/tree.h"

/* While these are held, NVML stays closed. Start from {0}. */
struct nvml_locks {
    int *fds;
    size_t count;
};

/* Has each process that is no member close NVML. */
int nvml_close(const struct tree *tree, const struct job *job, struct nvml_locks *locks);
void nvml_release(struct nvml_locks *locks);

enum nvml_state {
    NVML_UNUSED,
    NVML_OPEN,
    NVML_CLOSED
};

/* Gives its state, or fails if it has something of NVML's that it could not make again. */
int nvml_check(const struct tree *tree, const struct process *process);
