/* The two ways to reach a process: through the library if it runs under that, else the driver. */
#pragma once

#include "tools/cuda-checkpoint/options.h"

struct backend {
    int (*get_state)(pid_t pid, CUprocessState *ret_state);

    /* Takes one of the four actions, for which the process is in the right state. */
    int (*act)(const struct options *options, enum task action);
};

extern const struct backend through_library, through_driver;

int library_answers(pid_t pid, bool *ret_answers);

int driver_restore_thread(pid_t pid, pid_t *ret_tid);
