/* A graph that could not be built again would be found only when the old one is gone. So each is
 * built once beforehand, and thrown away. */
#pragma once

#include "shim/core/blockers.h"

#define GRAPH_TYPES (RECORD_BIT(GRAPH) | RECORD_BIT(GRAPH_EXEC))

/* Adds a reason against replay if one of them could not be built again. */
int graphs_try_rebuild(struct reasons *reasons);
int graphs_tear_down(void);
