/* Reaches a process even while it has no control socket. It has none in a copy that is being
 * restored, and from the end of a killed dump until CRIU lets it go. */
#pragma once

#include "tools/snapctl/base/procfs.h"

/* Whether it has started CUDA under the library, and is not ending. */
bool reach_has_control_thread(pid_t pid);

/* As process_connect(), but waits for a socket that is sure to come. */
int reach_process(const struct process *process, uint64_t timeout_ms, int *ret_fd);

/* Shows other commands that this process is restoring a copy, until the descriptor is closed. */
int reach_announce_restore(void);

/* Whether another snapctl is restoring a copy in the tree of `root`, or is making that tree. */
bool reach_sees_restore(const struct process_list *list, const struct process *root);

/* Whether the tree has a live process that runs under the library or is another snapctl, and so may
 * yet get a control socket. */
bool reach_sees_gpusnap(pid_t root);
