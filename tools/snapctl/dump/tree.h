/* The processes of a dump, and what CRIU cannot carry of them. */
#pragma once

#include "tools/snapctl/live/job.h"

/* The process and its descendants, parents first. Free it with process_list_free(). */
int tree_read(pid_t root, struct process_list *ret_tree);

/* Refuses, with the process, the descriptor or mapping, and a remedy, whatever CRIU cannot carry.
 * Until they are `parked`, the job's members may hold the driver's and the library's own. */
int tree_check(const struct process_list *tree, const struct job *job, bool parked);
