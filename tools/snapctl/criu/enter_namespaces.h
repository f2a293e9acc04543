/* Moves criu into the namespaces of the tree that it is to dump. It then sees an ordinary tree,
 * and the image can be restored in any namespaces. */
#pragma once

#include "tools/snapctl/base/procfs.h"

/* Refuses, with the remedy, a root that criu could not dump from there. */
int namespaces_check(const struct process *root);

/* The CLONE_NEW flags of the target's namespaces that are not ours. */
int namespaces_foreign(pid_t target);

/* Has our child, which is already in the right PID namespace, call setns() for the others. The
 * mounts are left to its plugin: see confinement.h. */
int namespaces_enter(pid_t child, const struct process *target, int flags);

/* Without CAP_SYS_RESOURCE, which containers lack, criu can read the target's limits only if it has
 * the same real user and group. This gives it those. It does not start up that way, so call it
 * later. */
int namespaces_enter_user(pid_t child, const struct process *target);
