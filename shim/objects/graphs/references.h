/* Which modules and events the program's graphs name. The driver crashes when it is asked about a
 * node whose module has gone, so a graph that has lost one must never be read again. */
#pragma once

#include "shim/objects/object.h"

/* For an object's `in_graphs`. */
enum {
    IN_SOME_GRAPHS = 1,
    IN_ANY_GRAPH = 2,
};

/* The serials of those objects. Start from {0}. */
struct uses {
    uint64_t *serials;
    size_t count, capacity;
};

/* `used` is a function, a kernel or an event, or NULL. With no `uses`, any graph may have it. */
void uses_add(struct uses *uses, struct object *used);
void uses_add_all(struct uses *uses, const struct uses *more);

/* What a node with these parameters names. `graph` is the program's handle, or NULL. */
void uses_add_params(CUgraph graph, const CUgraphNodeParams *params);

/* Whether the graph with these may name a module, a library or an event. */
bool uses_include(const struct uses *uses, const struct object *object);

void uses_clear(struct uses *uses);
