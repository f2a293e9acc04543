#include "shim/objects/object.h"

#include <utlist.h>

#include "common/base/util.h"
#include "shim/core/blockers.h"
#include "shim/objects/code/images.h"

struct object *all_objects, *objects_by_type[RECORD_TYPE_END];
HOT_DATA struct handle_map objects_by_handle, objects_by_real;
HOT_DATA atomic_bool objects_translated;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

struct object *object_find_typed(const void *handle, enum record_type type) {
    struct object *object = object_find(handle);
    return object && object->record.type == type ? object : NULL;
}

HOT void *to_program(void *real) {
    if (!objects_translated)
        return real;
    const struct object *object = object_of_real(real);
    /* One that we do not track needs a handle of its own, if its value could be mistaken. */
    if (!object && object_find(real))
        object = object_intern(&(struct object){.record.type = RECORD_FOREIGN, .real = real});
    return handle_or(object, real);
}

static void unmap(struct object *object) {
    handle_map_remove(&objects_by_handle, object_handle(object), object);
    handle_map_remove(&objects_by_real, object->real, object);
}

static void choose_handle(struct object *object) {
    /* The driver has reused the value of an object whose destroyer has yet to report back. */
    struct object *destroyed = object_of_real(object->real);
    if (destroyed)
        unmap(destroyed);

    /* A value in use gets a substitute, since a function cannot be made again to get another. */
    char *handle = object->real;
    if (object_find(handle)) {
        objects_translated = true;
        for (handle = (char *)object; object_find(handle);)
            handle += sizeof(void *);
    }
    object->record.handle = (uintptr_t)handle;
}

static void link_in(struct object *object) {
    struct object *first_allocation = objects_by_type[RECORD_ALLOCATION];
    if (first_allocation && object->record.type != RECORD_ALLOCATION)
        DL_PREPEND_ELEM2(all_objects, first_allocation, object, in_log.prev, in_log.next);
    else
        DL_APPEND2(all_objects, object, in_log.prev, in_log.next);
    DL_APPEND2(objects_by_type[object->record.type], object, in_type.prev, in_type.next);
    if (object->owner)
        DL_APPEND2(object->owner->children, object, in_owner.prev, in_owner.next);
    if (object->source)
        DL_APPEND2(object->source->dependents, object, in_source.prev, in_source.next);
    if (kinds[object->record.type]->has_handle)
        handle_map_put(&objects_by_handle, object_handle(object), object);
    if (object->real)
        handle_map_put(&objects_by_real, object->real, object);
}

static void link_out(struct object *object) {
    DL_DELETE2(objects_by_type[object->record.type], object, in_type.prev, in_type.next);
    DL_DELETE2(all_objects, object, in_log.prev, in_log.next);
    if (object->owner)
        DL_DELETE2(object->owner->children, object, in_owner.prev, in_owner.next);
    if (object->source)
        DL_DELETE2(object->source->dependents, object, in_source.prev, in_source.next);
    unmap(object);
}

static struct object *allocate(void) {
    bool is_reserved =
        handle_map_reserve(&objects_by_handle) && handle_map_reserve(&objects_by_real);
    static uint64_t last_serial;
    struct object *object = is_reserved ? calloc(1, sizeof *object) : NULL;
    if (object)
        object->serial = ++last_serial;
    return object;
}

static struct object *add_locked(const struct object *draft) {
    struct object *object = allocate();
    char *name = draft->record.name ? strdup(draft->record.name) : NULL;
    if (!object || (draft->record.name && !name)) {
        free(object);
        free(name);
        blocker_note(BLOCKER_NO_MEMORY, record_type_name(draft->record.type));
        return NULL;
    }
    object->record = draft->record;
    object->record.name = name;
    object->real = draft->real;
    object->owner = draft->owner;
    object->source = draft->source;
    object->image = draft->image;
    object->problem = draft->problem;
    object->left_alone = draft->left_alone;
    if (kinds[object->record.type]->has_handle)
        choose_handle(object);
    link_in(object);
    return object;
}

struct object *object_add(const struct object *draft) {
    LOCK_SCOPE(&lock);
    return add_locked(draft);
}

static struct object *parent_in_image(const struct object *object) {
    return object->source ? object->source : object->owner;
}

struct object *object_intern(const struct object *draft) {
    LOCK_SCOPE(&lock);
    struct object *known = object_of_real(draft->real);
    if (known && object_origin(parent_in_image(known)) == object_origin(parent_in_image(draft)))
        return known;
    return add_locked(draft);
}

static void retype(struct object *object, enum record_type type, struct object *owner) {
    link_out(object);
    if (type != object->record.type)
        free(atomic_exchange(&object->extra, NULL));
    object->record.type = type;
    object->owner = owner;
    link_in(object);
}

struct object *object_claim(enum record_type type, void *real, struct object *owner) {
    LOCK_SCOPE(&lock);
    struct object *known = object_of_real(real);
    if (!known || known->record.type != RECORD_FOREIGN)
        return add_locked(&(struct object){.record.type = type, .real = real, .owner = owner});
    retype(known, type, owner);
    return known;
}

void object_set(const struct object *draft) {
    const struct record *wanted = &draft->record;
    LOCK_SCOPE(&lock);
    FOR_EACH_CHILD(child, draft->owner) {
        const struct record *held = &child->record;
        if (held->type == wanted->type && held->setting.key == wanted->setting.key &&
            (held->type != RECORD_ATTRIBUTE || held->setting.device == wanted->setting.device)) {
            /* It moves to the end, since a later setting may depend on an earlier one. */
            link_out(child);
            child->record = *wanted;
            link_in(child);
            return;
        }
    }
    add_locked(draft);
}

struct object *object_adopt(struct record *record, struct object *owner, struct object *source) {
    LOCK_SCOPE(&lock);
    struct object *object = allocate();
    if (!object)
        return NULL;
    object->record = *record;
    object->record.name = TAKE(record->name);
    object->owner = owner;
    object->source = source;
    object->torn_down = true;
    link_in(object);
    return object;
}

/* Moves the object to the end of the list, after all that depends on it. */
static void detach(struct object *object, struct object **ended) {
    while (object->children)
        detach(object->children, ended);
    while (object->dependents)
        detach(object->dependents, ended);
    link_out(object);
    DL_APPEND2(*ended, object, in_log.prev, in_log.next);
}

static void destroy(struct object *ended) {
    for (struct object *object = ended, *next; object; object = next) {
        next = object->in_log.next;
        if (kinds[object->record.type]->forget)
            kinds[object->record.type]->forget(object);
        image_release(object->image);
        free(object->extra);
        free(object->record.name);
        free(object);
    }
}

void object_remove(struct object *object) {
    struct object *ended = NULL;
    if (object) {
        LOCK_SCOPE(&lock);
        detach(object, &ended);
    }
    destroy(ended);
}

void object_empty(struct object *object) {
    struct object *ended = NULL;
    {
        LOCK_SCOPE(&lock);
        while (object->children)
            detach(object->children, &ended);
        while (object->dependents)
            detach(object->dependents, &ended);
    }
    destroy(ended);
}

CUresult object_destroyed(struct object *object, CUresult status) {
    if (status == CUDA_SUCCESS)
        object_remove(object);
    return status;
}

static void hide(struct object *object, bool hidden) {
    FOR_EACH_CHILD(child, object)
        hide(child, hidden);
    if (hidden)
        handle_map_remove(&objects_by_real, object->real, object);
    else if (object->real && handle_map_reserve(&objects_by_real))
        handle_map_put(&objects_by_real, object->real, object);
}

void object_hide(struct object *object, bool hidden) {
    if (object && objects_translated) {
        LOCK_SCOPE(&lock);
        hide(object, hidden);
    }
}

CUresult object_end_hidden(struct object *object, CUresult status) {
    if (status != CUDA_SUCCESS)
        object_hide(object, false);
    return object_destroyed(object, status);
}

void object_demote(struct object *object, struct object *owner) {
    LOCK_SCOPE(&lock);
    retype(object, RECORD_FOREIGN, owner);
}

int object_set_real(struct object *object, void *real) {
    LOCK_SCOPE(&lock);
    if (!handle_map_reserve(&objects_by_real))
        return fail_memory();
    objects_translated = true;
    object->real = real;
    object->torn_down = false;
    handle_map_put(&objects_by_real, real, object);
    return 0;
}

void object_replace_image(struct object *object, struct image *image) {
    LOCK_SCOPE(&lock);
    image_release(atomic_exchange(&object->image, image));
}

void object_tear_down(struct object *object) {
    FOR_EACH_CHILD(child, object)
        object_tear_down(child);
    LOCK_SCOPE(&lock);
    handle_map_remove(&objects_by_real, object->real, object);
    object->real = NULL;
    object->torn_down = true;
}

struct object *object_context(struct object *object) {
    while (object && object->record.type != RECORD_CONTEXT)
        object = object->owner;
    return object;
}

struct object *object_origin(struct object *object) {
    while (object && object->record.type != RECORD_MODULE && object->record.type != RECORD_LIBRARY)
        object = parent_in_image(object);
    return object;
}

void object_keep_first_id(struct object *object, unsigned long long *id) {
    uint64_t first = 0;
    if (!atomic_compare_exchange_strong(&object->first_id, &first, *id))
        *id = first;
}

void objects_visit(void (*visit)(struct object *object, void *context), void *context) {
    LOCK_SCOPE(&lock);
    FOR_EACH_IN_LOG(object)
        visit(object, context);
}

size_t objects_count(enum record_type type) {
    size_t count = 0;
    FOR_EACH_OF(object, type)
        count += object_is_saved_as(object, 1U << type);
    return count;
}

static int compare_addresses(const void *a, const void *b) {
    uint64_t first = (*(struct object *const *)a)->record.handle;
    uint64_t second = (*(struct object *const *)b)->record.handle;
    return (first > second) - (first < second);
}

int objects_by_address(unsigned types, struct object ***ret_objects, size_t *ret_count) {
    size_t count = 0;
    FOR_EACH_WITH(object, types)
        count += object_is_saved_as(object, types);
    struct object **objects = calloc(count + 1, sizeof *objects);
    if (!objects)
        return fail_memory();
    *ret_count = 0;
    FOR_EACH_WITH(object, types)
        if (object_is_saved_as(object, types))
            objects[(*ret_count)++] = object;
    qsort(objects, count, sizeof *objects, compare_addresses);
    *ret_objects = objects;
    return 0;
}
