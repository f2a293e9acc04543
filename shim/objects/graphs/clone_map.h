/* What the driver knows of where nodes came from, which it loses when they are rebuilt. */
#pragma once

#include "shim/objects/object.h"

/* A clock that ticks whenever a node is destroyed, and its handle may come to mean another. */
uint64_t clone_map_now(void);
bool clone_map_node_lasted(CUgraphNode handle, uint64_t since);

/* Which node of a clone was made from which. Free it with free(). */
struct clone_map;

/* NULL if there is no memory. */
struct clone_map *clone_map_of_clone(CUgraph real_clone, CUgraph real_original);

/* NULL if the node has no clone there. */
CUgraphNode clone_map_find(const struct clone_map *map, CUgraphNode original);
