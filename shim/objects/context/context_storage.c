#include "shim/objects/context/context_storage.h"

#include <utlist.h>

#include "common/base/util.h"
#include "shim/core/gate.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/context_stack.h"

typedef void storage_destructor(CUcontext context, void *key, void *value);
typedef CUresult storage_put(CUcontext context, void *key, void *value, storage_destructor *);
typedef CUresult storage_get(void **value, CUcontext context, void *key);

struct stored {
    struct object *context;
    void *key, *value;
    storage_destructor *destructor;
    struct stored *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stored *all_stored;
static storage_put *_Atomic real_put;
static storage_get *_Atomic real_get;
static atomic_bool withholding;

void context_storage_withhold(bool withhold) {
    withholding = withhold;
}

static struct stored *take(const struct object *context, const void *key) {
    LOCK_SCOPE(&lock);
    for (struct stored *stored = all_stored; stored; stored = stored->next) {
        if (stored->context == context && stored->key == key) {
            LL_DELETE(all_stored, stored);
            return stored;
        }
    }
    return NULL;
}

static void destroy_value(CUcontext real, void *key, void *value) {
    struct object *context = object_of_real(real);
    AUTO_FREE struct stored *stored = withholding ? NULL : take(context, key);
    if (stored && stored->destructor)
        stored->destructor(object_handle(context), key, value);
}

uint64_t context_storage_put(struct opaque_call *call) {
    struct object *context = context_or_current((CUcontext)call->arguments[0]);
    if (!context)
        return opaque_proceed(call);
    struct stored *stored = malloc(sizeof *stored);
    if (!stored)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *stored = (struct stored){
        .context = context,
        .key = (void *)call->arguments[1],
        .value = (void *)call->arguments[2],
        .destructor = (storage_destructor *)call->arguments[3],
    };
    real_put = (storage_put *)call->real;
    CUresult status =
        real_put(to_driver((void *)call->arguments[0]), stored->key, stored->value, destroy_value);
    if (status != CUDA_SUCCESS) {
        free(stored);
        return status;
    }
    free(take(context, stored->key));
    LOCK_SCOPE(&lock);
    LL_APPEND(all_stored, stored);
    return status;
}

uint64_t context_storage_delete(struct opaque_call *call) {
    const struct object *context = context_or_current((CUcontext)call->arguments[0]);
    call->arguments[0] = (uintptr_t)to_driver((void *)call->arguments[0]);
    uint64_t result = opaque_proceed(call);
    if ((CUresult)result == CUDA_SUCCESS)
        free(take(context, (void *)call->arguments[1]));
    return result;
}

static __attribute__((cold)) bool recall(void **value, CUcontext handle, const void *key) {
    const struct object *context = object_find(handle ? handle : context_stack_top());
    LOCK_SCOPE(&lock);
    for (const struct stored *stored = all_stored; stored && value; stored = stored->next) {
        if (stored->context == context && stored->key == key) {
            *value = stored->value;
            return true;
        }
    }
    return false;
}

/* The runtime asks this in nearly every call of its own, polls included. */
static HOT CUresult get(void **value, CUcontext context, void *key) {
    CUresult status =
        gate_enter_if_exempt(__builtin_return_address(0)) ? CUDA_SUCCESS : gate_enter_to_poll();
    if (status == GATE_ASLEEP && recall(value, context, key)) {
        gate_leave();
        return CUDA_SUCCESS;
    }
    if (status == GATE_ASLEEP)
        status = gate_enter_instead("the runtime's first call in a context");
    if (status != CUDA_SUCCESS)
        return status;
    status = real_get(value, context ? to_driver(context) : NULL, key);
    gate_leave();
    return status;
}

void *context_storage_wrap_get(void *real) {
    real_get = (storage_get *)real;
    return get;
}

int context_storage_replay(struct object *context) {
    LOCK_SCOPE(&lock);
    for (const struct stored *stored = all_stored; stored; stored = stored->next)
        if (stored->context == context)
            TRY(driver_check(real_put(NULL, stored->key, stored->value, destroy_value),
                             "storing the runtime's state"));
    return 0;
}
