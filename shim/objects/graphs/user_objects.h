/* The user objects that a graph keeps alive. We keep a reference of our own to each, so that none
 * ends when a suspend destroys the graph. Start from {0}. */
#pragma once

#include "common/gpu/driver.h"

struct user_objects {
    struct user_object_ref {
        CUuserObject object;
        unsigned count;
    } * items;
    size_t count, capacity;
};

/* Out of memory, these two rule every engine out. */
void user_objects_add(struct user_objects *set, CUuserObject object, unsigned count);
void user_objects_add_all(struct user_objects *set, const struct user_objects *more);

void user_objects_subtract(struct user_objects *set, CUuserObject object, unsigned count);
void user_objects_clear(struct user_objects *set);

/* Has a rebuilt graph keep them alive too, and undoes that. */
int user_objects_attach(const struct user_objects *set, CUgraph rebuilt);
void user_objects_detach(const struct user_objects *set, CUgraph rebuilt);
