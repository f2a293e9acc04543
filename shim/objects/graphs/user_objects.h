/* The user objects that a graph keeps alive. We keep a reference of our own to each, so that none
 * ends when a suspend destroys the graph. Start from {0}. */
#pragma once

#include "common/gpu/driver.h"

struct holdings {
    struct holding {
        CUuserObject object;
        unsigned count;
    } * items;
    size_t count, capacity;
};

/* Out of memory, these two rule every engine out. */
void holdings_add(struct holdings *holdings, CUuserObject object, unsigned count);
void holdings_add_all(struct holdings *holdings, const struct holdings *more);

void holdings_subtract(struct holdings *holdings, CUuserObject object, unsigned count);
void holdings_clear(struct holdings *holdings);

/* Has a twin keep them alive too, and undoes that. */
int holdings_attach(const struct holdings *holdings, CUgraph twin);
void holdings_detach(const struct holdings *holdings, CUgraph twin);
