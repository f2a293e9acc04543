/* Instantiated graphs. The driver cannot be asked what one holds, so its graph is read when it is
 * made, and each later update is kept. A replay makes the same calls again. */
#pragma once

#include "shim/objects/graphs/rebuild.h"

/* The node by which the driver knows this one in that instantiated graph. */
CUgraphNode to_driver_exec_node(CUgraphExec handle, CUgraphNode node);

/* The rest is for the engine. */

/* Shows that it can be made again. Fails with a phrase. */
int exec_try_rebuild(struct object *exec);

int exec_tear_down(struct object *exec);
