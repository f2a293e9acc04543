#include "tests/driver/object.h"

#include "tests/driver/context.h"

/* Far from the heap and from libraries, so that following a handle crashes. */
#define FIRST_HANDLE 0x4a0000001000ULL
#define HANDLE_STEP 0x50

struct retired_handle {
    void *handle;
    enum kind kind;
    uint64_t ordinal;
    struct retired_handle *next;
};

static struct object *named_objects;
static struct retired_handle *retired;

/* The real driver's handles come from malloc, so their values come back. Here every other object
 * takes a retired one, but never that of its own forerunner in a context that was rebuilt. */
static void *choose_handle(const struct object *object) {
    static uintptr_t next_fresh = FIRST_HANDLE;
    static bool reuse;
    reuse = !reuse;

    struct retired_handle *old = retired;
    if (!reuse || !old || (old->kind == object->kind && old->ordinal == object->ordinal))
        return (void *)(next_fresh += HANDLE_STEP);
    void *handle = old->handle;
    retired = old->next;
    free(old);
    return handle;
}

void *object_new(enum kind kind, size_t size, struct context *context, void (*finish)(void *)) {
    struct object *object = allocate(size);
    *object = (struct object){.kind = kind, .id = new_id(), .context = context, .finish = finish};
    if (context)
        DL_APPEND(context->objects, object);
    if (kind != KIND_UNNAMED) {
        object->ordinal = context ? context->handles_given++ : object->id;
        object->handle = choose_handle(object);
        HASH_ADD_PTR(named_objects, handle, object);
    }
    return object;
}

void object_retire_handle(struct object *object) {
    struct retired_handle old = {object->handle, object->kind, object->ordinal, retired};
    retired = duplicate(&old, sizeof old);
    HASH_DEL(named_objects, object);
    object->handle = NULL;
}

void object_destroy(void *any_object) {
    struct object *object = any_object;
    if (object->finish)
        object->finish(object);
    if (object->handle)
        object_retire_handle(object);
    if (object->context)
        DL_DELETE(object->context->objects, object);
    free(object);
}

void *object_find(enum kind kind, const void *handle) {
    struct object *object;
    HASH_FIND_PTR(named_objects, &handle, object);
    return object && object->kind == kind ? object : NULL;
}

struct reference object_reference(const struct object *object) {
    return (struct reference){object->handle, object->id};
}

void *object_follow(struct reference reference) {
    struct object *object;
    HASH_FIND_PTR(named_objects, &reference.handle, object);
    return object && object->id == reference.id ? object : NULL;
}
