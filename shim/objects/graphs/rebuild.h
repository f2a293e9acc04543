/* Builds the graph that a description gives. The gate is closed. */
#pragma once

#include "shim/objects/graphs/description.h"

/* Sets `rebuilt` in the description and its nodes. The caller destroys the graph. Fails with a
 * phrase. */
int rebuild_graph(struct description *description);
void rebuild_destroy(struct description *description);

/* Does again what the program did to the node, once the rebuilt graph is instantiated. */
int rebuild_apply_change(CUgraphExec exec, const struct node *node);
