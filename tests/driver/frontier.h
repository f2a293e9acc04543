/* The nodes that the next one captured in a stream will depend on. An event keeps a copy. */
#pragma once

#include "tests/driver/graph.h"

struct frontier {
    CUgraphNode *nodes;
    CUgraphEdgeData *data;
    size_t count;
};

static inline struct dependencies frontier_view(const struct frontier *frontier) {
    return (struct dependencies){frontier->nodes, frontier->data, frontier->count};
}

/* Leaves out the nodes that it has. Either function may be given a view of the frontier itself. */
void frontier_add(struct frontier *frontier, struct dependencies more);
void frontier_set(struct frontier *frontier, struct dependencies nodes);
void frontier_clear(struct frontier *frontier);

/* Whether each node of `other` is in the frontier, or comes before one that is. */
bool frontier_follows(const struct frontier *frontier, const struct frontier *other,
                      const struct graph *graph);
