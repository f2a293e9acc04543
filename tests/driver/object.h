/* Objects and their handles. A handle is only ever looked up: it points at nothing. */
#pragma once

#include <uthash.h>
#include <utlist.h>

#include "tests/driver/core.h"

enum kind {
    KIND_UNNAMED, /* has no handle */
    KIND_ARRAY,
    KIND_CONTEXT,
    KIND_EVENT,
    KIND_FUNCTION,
    KIND_GRAPH,
    KIND_GRAPH_EXEC,
    KIND_GRAPH_NODE,
    KIND_KERNEL,
    KIND_LIBRARY,
    KIND_MIPMAP,
    KIND_MODULE,
    KIND_PHYSICAL,
    KIND_POOL,
    KIND_STREAM,
    KIND_TOKEN,
    KIND_USER_OBJECT,
};

/* The first member of each kind's struct. */
struct object {
    enum kind kind;
    void *handle;
    uint64_t id;
    uint64_t ordinal;        /* among the objects that its context has made since it started */
    struct context *context; /* which destroys it when it ends, or NULL */
    void (*finish)(void *object);
    struct object *prev, *next;
    UT_hash_handle hh;
};

/* Returns a zeroed struct of `size` bytes. `finish`, if given, releases what it holds. */
void *object_new(enum kind kind, size_t size, struct context *context, void (*finish)(void *));
void object_destroy(void *object);

/* Ends the handle alone. */
void object_retire_handle(struct object *object);

/* Returns NULL unless the handle is that of a live object of this kind. */
void *object_find(enum kind kind, const void *handle);

/* Names one object for good, though its handle's value may come back. */
struct reference {
    const void *handle;
    uint64_t id;
};

struct reference object_reference(const struct object *object);

/* Returns NULL if the object has been destroyed. */
void *object_follow(struct reference reference);

/* Declares `variable`, or returns CUDA_ERROR_INVALID_HANDLE. */
#define FIND(type, variable, kind, handle)                                                         \
    struct type *variable = object_find(kind, handle);                                             \
    REQUIRE(variable, INVALID_HANDLE)
