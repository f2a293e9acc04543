#include "shim/intercept/opaque.h"

#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/control/options.h"
#include "shim/intercept/gate.h"
#include "shim/intercept/opaque_stubs.h"
#include "shim/objects/function.h"
#include "shim/objects/lease.h"
#include "shim/objects/obstacles.h"

#define CALLERS_STACK_MAX MIB

/* Passed by value, this stands for the arguments that did not fit in registers. */
struct stack_arguments {
    uint64_t words[18];
};

struct opaque_rest {
    double floats[7];
    const struct stack_arguments *stack;
};

typedef uint64_t any_function(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, double,
                              double, double, double, double, double, double, double,
                              struct stack_arguments);

static struct opaque_entry {
    any_function *real;
    opaque_handler *handler;
    char name[64];
} entries[OPAQUE_STUB_COUNT];

extern char opaque_stubs[];
any_function opaque_call;

/* The words past the real arguments are the caller's own, which a sanitizer may have fenced. */
#define READS_CALLER_STACK __attribute__((no_sanitize("address", "thread")))

READS_CALLER_STACK uint64_t opaque_call(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e,
                                        uint64_t f, double x0, double x1, double x2, double x3,
                                        double x4, double x5, double x6, double stub,
                                        struct stack_arguments stack) {
    CUresult refusal = gate_enter(entries[(size_t)stub].name);
    if (refusal != CUDA_SUCCESS)
        return refusal;
    struct opaque_rest rest = {{x0, x1, x2, x3, x4, x5, x6}, &stack};
    struct opaque_call call = {{a, b, c, d, e, f}, &entries[(size_t)stub], &rest};
    uint64_t result = call.entry->handler(&call);
    gate_leave();
    return result;
}

READS_CALLER_STACK uint64_t opaque_proceed(struct opaque_call *call) {
    const uint64_t *a = call->arguments;
    const double *x = call->rest->floats;
    return call->entry->real(a[0], a[1], a[2], a[3], a[4], a[5], x[0], x[1], x[2], x[3], x[4], x[5],
                             x[6], 0, *call->rest->stack);
}

void *opaque_real(const struct opaque_call *call) {
    return (void *)call->entry->real;
}

/* `place` may not be a pointer at all, so the kernel does the reading and writing. It may be left
 * over in a register and point into the driver's own data, so only the caller's stack is touched.
 */
static void translate_returned_function(uint64_t place, const struct object *module) {
    void *value = NULL;
    if (place - (uintptr_t)__builtin_frame_address(0) > CALLERS_STACK_MAX)
        return;
    if (!read_if_mapped(&value, place, sizeof value))
        return;
    const struct object *function = object_of_real(value);
    if (function && function->owner == module && object_handle(function) != value) {
        value = object_handle(function);
        struct iovec ours = {&value, sizeof value}, theirs = {(void *)place, sizeof value};
        (void)process_vm_writev(getpid(), &ours, 1, &theirs, 1, 0);
    }
}

uint64_t opaque_guess(struct opaque_call *call) {
    struct object *module = NULL;
    bool is_handle[OPAQUE_REGISTERS];
    for (size_t i = 0; i < OPAQUE_REGISTERS; i++) {
        struct object *object = object_find((void *)call->arguments[i]);
        is_handle[i] = object != NULL;
        if (!object)
            continue;
        if (object->real != object_handle(object))
            say(LEVEL_DEBUG, "took argument %zu of %s for a handle", i, call->entry->name);
        call->arguments[i] = (uintptr_t)object->real;
        if (object->record.type == RECORD_MODULE || object->record.type == RECORD_LIBRARY_MODULE)
            module = object;
    }
    uint64_t result = opaque_proceed(call);
    if (module) {
        functions_adopt(module);
        for (size_t i = 0; i < OPAQUE_REGISTERS; i++)
            if (!is_handle[i])
                translate_returned_function(call->arguments[i], module);
    }
    return result;
}

void *opaque_wrap(const char *name, void *real, opaque_handler *handler) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&lock);
    for (size_t i = 0; i < OPAQUE_STUB_COUNT; i++) {
        struct opaque_entry *entry = &entries[i];
        if (!entry->real) {
            *entry = (struct opaque_entry){.real = (any_function *)real, .handler = handler};
            (void)snprintf(entry->name, sizeof entry->name, "%s", name);
        }
        if (entry->real == (any_function *)real && entry->handler == handler)
            return opaque_stubs + i * OPAQUE_STUB_SIZE;
    }
    obstacle_note(OBSTACLE_UNWRAPPED, name);
    return real;
}

static uint64_t call_newer(struct opaque_call *call) {
    obstacle_note(OBSTACLE_NEWER_CALL, call->entry->name);
    lease_await(); /* it may allocate, and may not bear being made twice */
    return opaque_guess(call);
}

void *opaque_wrap_newer(const char *name, void *real) {
    return opaque_wrap(name, real, call_newer);
}
