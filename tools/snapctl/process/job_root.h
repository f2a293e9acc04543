/* The job that a signalled process belongs to: the topmost of its ancestors that run under the
 * library without a break, and all below that. Interactive shells, snapctl itself and whatever has
 * adopted this snapctl only start jobs, and are no part of one. */
#pragma once

#include "tools/snapctl/client/job.h"

/* 0 if the process has ended, or is no part of a job. */
pid_t job_root_find(pid_t pid);

/* The process whose dump holds all these ranks: one of them if it is above the rest, and otherwise
 * their job's root. Refuses if that is not above them all either. */
int job_root_of_ranks(const struct job *ranks, pid_t *ret_root);

/* Refuses, and names the process to dump, if a member of this tree has ranks outside it. */
int job_root_check(const struct job *tree, pid_t root);

/* Locks the job until the descriptor is closed. Returns false if another snapctl had the lock; with
 * `waits`, only after that one has finished. */
bool job_root_lock(pid_t root, bool waits, int *ret_fd);

/* Waits for another lock of the job's, which is for its calls of gpusnap_dump(). */
int job_root_lock_calls(pid_t root);
