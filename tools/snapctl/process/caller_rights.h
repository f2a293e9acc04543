/* What an agent's worker refuses, so that its caller gains nothing by a dump or a copy. The kernel
 * enforces the rest: see base/caller.h and criu/confinement.h. Without a caller, these pass. */
#pragma once

#include "tools/snapctl/base/causes.h"
#include "tools/snapctl/process/tree.h"

/* Refuses a process that the caller could not trace. `root` is the first of its tree. */
int rights_check_process(pid_t pid, pid_t root);

/* Names each such process, and whatever the tree holds that a copy could not be given. */
void rights_check_tree(const struct tree *tree, bool is_frozen, struct causes *causes);

/* Before a copy runs: refuses it if a swapped link, or a descriptor that was added during the dump,
 * has led CRIU to something that only CRIU's capabilities could open, or if it
 * has more threads than the caller could start. */
int rights_check_copy(pid_t init, pid_t root);
