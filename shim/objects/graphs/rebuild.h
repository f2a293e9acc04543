/* Builds the graph that a plan describes. The gate is closed. */
#pragma once

#include "shim/objects/graphs/description.h"

/* Sets `twin` in the plan and its nodes. The caller destroys the graph. Fails with a phrase. */
int twin_build(struct plan *plan);
void twin_destroy(struct plan *plan);

/* Does again to an instantiated twin what the program did to the node. */
int twin_change(CUgraphExec exec, const struct node *node);
