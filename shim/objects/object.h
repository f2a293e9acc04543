/* The log in memory: the program's live objects, each with the record that would make it again.
 *
 * Hooks change it inside the gate, and the functions here take its lock themselves. The engine
 * walks it without the lock, while the gate is closed. As with the driver, an object may not be
 * used on one thread while another destroys it. */
#pragma once

#include "common/gpu/driver.h"
#include "common/object_log/records.h"
#include "shim/objects/handle_map.h"

/* The type of an object that only needs its handle translated, and is not logged. */
#define RECORD_FOREIGN ((enum record_type)0)

struct object_links {
    struct object *prev, *next;
};

struct object {
    struct record record;   /* first, so that a tree of records is a tree of objects */
    void *real;             /* the driver's handle; for a global, its address */
    void *_Atomic extra;    /* its kind's own, freed with it */
    bool torn_down;         /* a replay must make it again */
    atomic_bool left_alone; /* memory that is not ours to save: on a free list, or shared */
    bool is_searched;       /* of a module: all its globals are logged */
    atomic_uchar in_graphs; /* see graphs/references.h */
    uint64_t serial;        /* no other object has had it */
    uint64_t number;        /* in the log that was written last */

    /* It ends when either of these does. */
    struct object *owner, *source;
    struct object *children, *dependents;
    struct object_links in_log, in_type, in_owner, in_source;

    _Atomic uint64_t first_id;   /* of a context or stream, as first told to the program */
    const char *_Atomic problem; /* why it cannot be made again */
    struct image *_Atomic image; /* of a module or library */
    atomic_bool used;            /* the program has asked for it, or for something in it, by name */
};

/* What a kind of object does. Any of these may be NULL. */
struct kind {
    bool has_handle;
    /* Brings the record up to date. The GPU is idle, and the object's context is current. */
    int (*freeze)(struct object *object);
    /* Makes it again, with its context current. */
    int (*replay)(struct object *object);
    /* In its place, for a kind whose content is in the snapshot. A copy has none to give. */
    int (*replay_stored)(struct object *object, struct snapshot *snapshot);
    /* Gives back what we hold for it, now that it has ended. Called with no lock held. */
    void (*forget)(struct object *object);
};

extern const struct kind *const kinds[RECORD_TYPE_END];

extern struct object *all_objects, *objects_by_type[RECORD_TYPE_END];
extern struct handle_map objects_by_handle, objects_by_real;

/* Whether any handle or address has ever differed from the driver's. */
extern atomic_bool objects_translated;

/* Each goes from the oldest to the newest. A server has ten thousand objects, which take
 * milliseconds to walk, so each type has a list of its own. Allocations can be far more, and
 * nothing depends on them. So they come last, and only FOR_EACH_IN_LOG goes on to them. */
#define FOR_EACH_IN_LOG(object)                                                                    \
    for (struct object *object = all_objects; object; object = object->in_log.next)
#define FOR_EACH_OBJECT(object)                                                                    \
    for (struct object *object = all_objects; object && object->record.type != RECORD_ALLOCATION;  \
         object = object->in_log.next)
#define FOR_EACH_OF(object, type)                                                                  \
    for (struct object *object = objects_by_type[type]; object; object = object->in_type.next)

/* One type after another. A `break` ends only the present one. */
#define FOR_EACH_WITH(object, types)                                                               \
    for (unsigned left_ = (types) & ((1ULL << RECORD_TYPE_END) - 1); left_; left_ &= left_ - 1)    \
        FOR_EACH_OF(object, __builtin_ctz(left_))
#define FOR_EACH_CHILD(child, parent)                                                              \
    for (struct object *child = (parent)->children; child; child = child->in_owner.next)

static inline void *object_handle(const struct object *object) {
    return (void *)object->record.handle;
}

static inline struct object *object_find(const void *handle) {
    return handle_map_get(&objects_by_handle, handle);
}

static inline struct object *object_of_real(const void *real) {
    return handle_map_get(&objects_by_real, real);
}

static inline bool object_is_saved_as(const struct object *object, unsigned types) {
    return types >> object->record.type & 1 && !object->left_alone &&
           !(object->record.type == RECORD_MAPPING && object->source->left_alone);
}

/* NULL unless the handle is of that type. */
struct object *object_find_typed(const void *handle, enum record_type type);

/* A value that is not one of our handles passes unchanged. */
static inline void *to_driver(void *handle) {
    const struct object *object = objects_translated ? object_find(handle) : NULL;
    return object ? object->real : handle;
}

void *to_program(void *real);

/* Logs an object that the driver has just made, copying the draft's record, name, real, owner,
 * source and image. If its kind has a handle, the program gets the real one, unless it holds that
 * value already. Out of memory, this rules snapshots out and returns NULL. */
struct object *object_add(const struct object *draft);

/* The same for what the driver hands out many times, such as a function: finds it if it is known.
 */
struct object *object_intern(const struct object *draft);

/* Logs what the program may have been given already, untracked, and so keeps its handle. */
struct object *object_claim(enum record_type type, void *real, struct object *owner);

/* The handle to give to the program for what one of the three above returned. */
static inline void *handle_or(const struct object *object, void *real) {
    return object ? object_handle(object) : real;
}

/* Logs a setting of its owner, in place of an earlier one of the same type, key and device. */
void object_set(const struct object *draft);

/* Takes over a record from a stored log, as an object that is torn down. */
struct object *object_adopt(struct record *record, struct object *owner, struct object *source);

/* Ends it, and all that depends on it. Accepts NULL. */
void object_remove(struct object *object);

/* Ends all that depends on it, and keeps it. */
void object_empty(struct object *object);

/* Ends the object if `status` is success, and returns that. The object must have been looked up
 * before the driver destroyed it, because the driver may then hand its value to another thread. */
CUresult object_destroyed(struct object *object, CUresult status);

/* The same around the call itself. Meanwhile to_program() does not take a new object for this one.
 */
#define OBJECT_DESTROY(object, call) (object_hide(object, true), object_end_hidden(object, call))
void object_hide(struct object *object, bool hidden);
CUresult object_end_hidden(struct object *object, CUresult status);

/* Makes it a mere part of another, which may be NULL. That frees its `extra`. */
void object_demote(struct object *object, struct object *owner);

/* Gives a torn-down object its new real handle. */
int object_set_real(struct object *object, void *real);

/* Takes over the reference. */
void object_replace_image(struct object *object, struct image *image);

/* Marks it, and all that it owns, as destroyed by the engine. */
void object_tear_down(struct object *object);

/* The context that it lives in, or NULL. */
struct object *object_context(struct object *object);

/* The module or library whose image it comes from, or NULL. */
struct object *object_origin(struct object *object);

/* Ids change in a replay. This puts the first one that the driver gave in place of a later one. */
void object_keep_first_id(struct object *object, unsigned long long *id);

/* Calls `visit` on each object under the lock, so it is safe while the program runs. */
void objects_visit(void (*visit)(struct object *object, void *context), void *context);

/* The next two are for the engine, and leave out what is left alone. */
size_t objects_count(enum record_type type);

/* The objects of a set of types, in an array that the caller frees. */
int objects_by_address(unsigned types, struct object ***ret_objects, size_t *ret_count);
