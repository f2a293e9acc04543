/* Builds the graph that a plan describes. The gate is closed. */
#pragma once

#include "shim/objects/graphs/description.h"

/* Sets `rebuilt` in the plan and its nodes. The caller destroys the graph. Fails with a phrase. */
int graph_rebuild(struct description *description);
void rebuilt_destroy(struct description *description);

/* Does again to an instantiated twin what the program did to the node. */
int rebuilt_change(CUgraphExec exec, const struct node *node);
