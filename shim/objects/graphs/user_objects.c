#include "shim/objects/graphs/user_objects.h"

#include "common/base/util.h"
#include "shim/core/blockers.h"

static struct user_object_ref *find(const struct user_objects *set, CUuserObject object) {
    for (size_t i = 0; i < set->count; i++)
        if (set->items[i].object == object)
            return &set->items[i];
    return NULL;
}

void user_objects_add(struct user_objects *set, CUuserObject object, unsigned count) {
    struct user_object_ref *held = find(set, object);
    if (held)
        held->count += count;
    else if (array_reserve(&set->items, &set->capacity, set->count + 1, sizeof *held) == 0 &&
             driver.cuUserObjectRetain(object, 1) == CUDA_SUCCESS)
        set->items[set->count++] = (struct user_object_ref){object, count};
    else
        blocker_note(BLOCKER_NO_MEMORY, "a user object");
}

void user_objects_add_all(struct user_objects *set, const struct user_objects *more) {
    for (size_t i = 0; more && i < more->count; i++)
        user_objects_add(set, more->items[i].object, more->items[i].count);
}

void user_objects_subtract(struct user_objects *set, CUuserObject object, unsigned count) {
    struct user_object_ref *held = find(set, object);
    if (!held || (held->count -= MIN(count, held->count)))
        return;
    *held = set->items[--set->count];
    (void)driver.cuUserObjectRelease(object, 1);
}

void user_objects_clear(struct user_objects *set) {
    for (size_t i = 0; i < set->count; i++)
        (void)driver.cuUserObjectRelease(set->items[i].object, 1);
    free(set->items);
    *set = (struct user_objects){0};
}

int user_objects_attach(const struct user_objects *set, CUgraph rebuilt) {
    for (size_t i = 0; i < set->count; i++)
        TRY(DRIVER_CALL(cuGraphRetainUserObject, rebuilt, set->items[i].object, set->items[i].count,
                        0));
    return 0;
}

void user_objects_detach(const struct user_objects *set, CUgraph rebuilt) {
    for (size_t i = 0; i < set->count; i++)
        (void)driver.cuGraphReleaseUserObject(rebuilt, set->items[i].object, set->items[i].count);
}
