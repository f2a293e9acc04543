/* The command line, which is that of NVIDIA's cuda-checkpoint. */
#pragma once

#include "common/gpu/driver.h"
#include "common/protocol/protocol.h"

enum task {
    TASK_NONE,
    TASK_LOCK,
    TASK_CHECKPOINT,
    TASK_RESTORE,
    TASK_UNLOCK,
    TASK_TOGGLE,
    TASK_GET_STATE,
    TASK_GET_RESTORE_TID,
    TASK_LAUNCH_JOB,
    TASK_HELP,
};

struct options {
    enum task task;
    char **command; /* of a job */
    pid_t pid;
    unsigned timeout_ms; /* for a lock; 0 for none */
    unsigned pair_count;
    CUcheckpointGpuPair pairs[CONTROL_GPUS_MAX];
};

/* The words of --action. */
extern const char *const action_names[TASK_UNLOCK + 1];

int options_parse(int argc, char **argv, struct options *ret_options);
void options_print_help(void);
