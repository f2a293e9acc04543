/* Contexts, and each thread's stack of them. */
#pragma once

#include <stdatomic.h>

#include "tests/driver/object.h"

#define LIMIT_COUNT (CU_LIMIT_PERSISTING_L2_CACHE_SIZE + 1)

struct context {
    struct object object;
    CUdevice device;
    bool is_primary;
    enum {
        CONTEXT_ENDED,
        CONTEXT_ACTIVE,
        CONTEXT_ENDING
    } state;
    unsigned retains;
    unsigned stacked; /* on threads' stacks, which keep its handle from being reused */
    unsigned flags;

    uint64_t generation;    /* counts every start of any context; what cuCtxGetId gives */
    _Atomic CUresult error; /* sticky; running work stops when it is set */
    atomic_uint peers;      /* a bit for each other device that its kernels can reach */
    const struct context *peer_contexts[DEVICES_MAX]; /* each such bit dies with one of these */
    size_t limits[LIMIT_COUNT];
    CUfunc_cache cache_config;
    CUsharedconfig shared_config;

    struct object *objects;
    uint64_t handles_given;
    struct stream *default_streams;
    struct block *open_block; /* where small allocations go */
    struct stored_value *storage;
    struct context *next;
};

/* Finds the context, or the current one for NULL, whether or not it is usable. */
CUresult context_find_any(CUcontext handle, struct context **ret_context);

/* Fails unless it is active and has met no fault. */
CUresult context_check(const struct context *context);

/* Declares `variable` as a usable context, or returns the reason that there is none. */
#define FIND_CONTEXT(variable, handle)                                                             \
    struct context *variable;                                                                      \
    CHECK(context_find_any(handle, &(variable)));                                                  \
    CHECK(context_check(variable))

#define ENTER_CONTEXT(variable)                                                                    \
    ENTER();                                                                                       \
    FIND_CONTEXT(variable, NULL)

void context_set_default_settings(struct context *context);

/* Runs the destructors of the values kept through the export table, without the lock. */
void storage_destroy(struct context *context);
