#include "shim/objects/graphs/user_objects.h"

#include "common/base/util.h"
#include "shim/core/blockers.h"

static struct holding *find(const struct user_objects *user_objects, CUuserObject object) {
    for (size_t i = 0; i < user_objects->count; i++)
        if (user_objects->items[i].object == object)
            return &user_objects->items[i];
    return NULL;
}

void user_objects_add(struct user_objects *user_objects, CUuserObject object, unsigned count) {
    struct holding *held = find(user_objects, object);
    if (held)
        held->count += count;
    else if (array_reserve(&user_objects->items, &user_objects->capacity, user_objects->count + 1,
                           sizeof *held) == 0 &&
             driver.cuUserObjectRetain(object, 1) == CUDA_SUCCESS)
        user_objects->items[user_objects->count++] = (struct holding){object, count};
    else
        blocker_note(BLOCKER_NO_MEMORY, "a user object");
}

void user_objects_add_all(struct user_objects *user_objects, const struct user_objects *more) {
    for (size_t i = 0; more && i < more->count; i++)
        user_objects_add(user_objects, more->items[i].object, more->items[i].count);
}

void user_objects_subtract(struct user_objects *user_objects, CUuserObject object, unsigned count) {
    struct holding *held = find(user_objects, object);
    if (!held || (held->count -= MIN(count, held->count)))
        return;
    *held = user_objects->items[--user_objects->count];
    (void)driver.cuUserObjectRelease(object, 1);
}

void user_objects_clear(struct user_objects *user_objects) {
    for (size_t i = 0; i < user_objects->count; i++)
        (void)driver.cuUserObjectRelease(user_objects->items[i].object, 1);
    free(user_objects->items);
    *user_objects = (struct user_objects){0};
}

int user_objects_attach(const struct user_objects *user_objects, CUgraph rebuilt) {
    for (size_t i = 0; i < user_objects->count; i++)
        TRY(DRIVER_CALL(cuGraphRetainUserObject, rebuilt, user_objects->items[i].object,
                        user_objects->items[i].count, 0));
    return 0;
}

void user_objects_detach(const struct user_objects *user_objects, CUgraph rebuilt) {
    for (size_t i = 0; i < user_objects->count; i++)
        (void)driver.cuGraphReleaseUserObject(rebuilt, user_objects->items[i].object,
                                              user_objects->items[i].count);
}
