/* Which modules and events the program's graphs name. The driver crashes when it is asked about a
 * node whose module has gone, so a graph that has lost one must never be read again. */
#pragma once

#include "shim/objects/graphs/description.h"

/* For an object's `in_graphs`. */
enum {
    IN_SOME_GRAPHS = 1,
    IN_ANY_GRAPH = 2,
    IN_DEFERRED_GRAPH = 4, /* at this replay, or at an earlier one */
};

/* The serials of those objects. Start from {0}. */
struct references {
    uint64_t *serials;
    size_t count, capacity;
};

/* `used` is a function, a kernel or an event, or NULL. With no `references`, any graph may have it.
 */
void references_add(struct references *references, struct object *used);
void references_add_all(struct references *references, const struct references *more);

/* What a node with these parameters names. `graph` is the program's handle, or NULL. */
void references_add_params(CUgraph graph, const CUgraphNodeParams *params);

/* Whether the graph with these may name a module, a library or an event. */
bool references_include(const struct references *references, const struct object *object);

/* Marks what a deferred graph's node names, and asks whether any may name the object. */
void references_add_deferred(const struct action *action);
bool references_are_deferred(struct object *used);

void references_clear(struct references *references);
