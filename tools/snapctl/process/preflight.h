/* Looks in a tree for what CRIU cannot dump. */
#pragma once

#include "tools/snapctl/process/tree.h"

/* Refuses, with the process, the descriptor or mapping, and a remedy. Until they are `parked`, the
 * job's members may hold the driver's devices. */
int preflight_check(const struct tree *tree, const struct job *job, bool parked);
