/* Instantiated graphs. The driver cannot be asked what one holds, so its graph is read when it is
 * made, and each later update is kept. A replay makes the same calls again. */
#pragma once

#include "shim/objects/graphs/rebuild.h"

/* The node by which the driver knows this one in that instantiated graph. */
CUgraphNode to_driver_exec_node(CUgraphExec handle, CUgraphNode node);

/* Whether the program runs although it is torn down. Its replay ends that. */
bool exec_is_deferred(const struct object *exec);
void exec_defer(struct object *exec);

/* description_visit() on the graph that it was made from, and on its last update. */
int exec_visit(struct object *exec, int (*visit)(struct node *node, void *context), void *context);

/* The rest is for the engine. */

/* Shows that it can be made again. Fails with a phrase. */
int exec_try_rebuild(struct object *exec);

int exec_tear_down(struct object *exec);
