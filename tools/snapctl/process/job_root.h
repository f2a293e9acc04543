/* The job that a signalled process belongs to: the topmost of its ancestors that run under the
 * library without a break, and all below that. Interactive shells, snapctl itself and whatever has
 * adopted this snapctl only start jobs, and are no part of one. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* 0 if the process has ended, or is no part of a job. */
pid_t job_root_find(pid_t pid);

/* Locks the job until the descriptor is closed. Returns false if another snapctl had the lock; with
 * `waits`, only after that one has finished. */
bool job_root_lock(pid_t root, bool waits, int *ret_fd);
