#include "shim/objects/graphs/user_objects.h"

#include "common/base/util.h"
#include "shim/core/blockers.h"

static struct holding *find(const struct holdings *holdings, CUuserObject object) {
    for (size_t i = 0; i < holdings->count; i++)
        if (holdings->items[i].object == object)
            return &holdings->items[i];
    return NULL;
}

void holdings_add(struct holdings *holdings, CUuserObject object, unsigned count) {
    struct holding *held = find(holdings, object);
    if (held)
        held->count += count;
    else if (array_reserve(&holdings->items, &holdings->capacity, holdings->count + 1,
                           sizeof *held) == 0 &&
             driver.cuUserObjectRetain(object, 1) == CUDA_SUCCESS)
        holdings->items[holdings->count++] = (struct holding){object, count};
    else
        obstacle_note(OBSTACLE_NO_MEMORY, "a user object");
}

void holdings_add_all(struct holdings *holdings, const struct holdings *more) {
    for (size_t i = 0; more && i < more->count; i++)
        holdings_add(holdings, more->items[i].object, more->items[i].count);
}

void holdings_subtract(struct holdings *holdings, CUuserObject object, unsigned count) {
    struct holding *held = find(holdings, object);
    if (!held || (held->count -= MIN(count, held->count)))
        return;
    *held = holdings->items[--holdings->count];
    (void)driver.cuUserObjectRelease(object, 1);
}

void holdings_clear(struct holdings *holdings) {
    for (size_t i = 0; i < holdings->count; i++)
        (void)driver.cuUserObjectRelease(holdings->items[i].object, 1);
    free(holdings->items);
    *holdings = (struct holdings){0};
}

int holdings_attach(const struct holdings *holdings, CUgraph twin) {
    for (size_t i = 0; i < holdings->count; i++)
        TRY(DRIVER_CALL(cuGraphRetainUserObject, twin, holdings->items[i].object,
                        holdings->items[i].count, 0));
    return 0;
}

void holdings_detach(const struct holdings *holdings, CUgraph twin) {
    for (size_t i = 0; i < holdings->count; i++)
        (void)driver.cuGraphReleaseUserObject(twin, holdings->items[i].object,
                                              holdings->items[i].count);
}
