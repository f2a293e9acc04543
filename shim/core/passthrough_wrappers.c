#include "shim/core/passthrough_wrappers.h"

#include "common/base/util.h"
#include "shim/core/blockers.h"
#include "shim/core/gate.h"
#include "shim/core/trampolines.h"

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
    void *real;
    opaque_handler *handler;
    bool is_gated;
    char name[71];
} entries[OPAQUE_STUB_COUNT];

extern char opaque_stubs[];
any_function opaque_call;

/* The words past the real arguments are the caller's own, which a sanitizer may have poisoned. */
#define READS_CALLER_STACK __attribute__((no_sanitize("address", "thread")))

READS_CALLER_STACK uint64_t opaque_call(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e,
                                        uint64_t f, double x0, double x1, double x2, double x3,
                                        double x4, double x5, double x6, double stub,
                                        struct stack_arguments stack) {
    const struct opaque_entry *entry = &entries[(size_t)stub];
    void *caller = __builtin_return_address(0);
    CUresult refusal =
        entry->is_gated && !gate_enter_if_exempt(caller) ? gate_enter(entry->name) : CUDA_SUCCESS;
    if (refusal != CUDA_SUCCESS)
        return refusal;
    struct opaque_rest rest = {{x0, x1, x2, x3, x4, x5, x6}, &stack};
    uint64_t result = entry->handler(
        &(struct opaque_call){{a, b, c, d, e, f}, entry->name, entry->real, caller, &rest});
    if (entry->is_gated)
        gate_leave();
    return result;
}

READS_CALLER_STACK uint64_t opaque_proceed(struct opaque_call *call) {
    const uint64_t *a = call->arguments;
    const double *x = call->rest->floats;
    return ((any_function *)call->real)(a[0], a[1], a[2], a[3], a[4], a[5], x[0], x[1], x[2], x[3],
                                        x[4], x[5], x[6], 0, *call->rest->stack);
}

static void *find_stub(const char *name, struct opaque_entry wanted) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&lock);
    for (size_t i = 0; i < OPAQUE_STUB_COUNT; i++) {
        struct opaque_entry *entry = &entries[i];
        if (!entry->real) {
            *entry = wanted;
            COPY_TEXT(entry->name, name);
        }
        if (entry->real == wanted.real && entry->handler == wanted.handler)
            return opaque_stubs + i * OPAQUE_STUB_SIZE;
    }
    blocker_note(BLOCKER_UNWRAPPED, name);
    return wanted.real;
}

void *opaque_wrap(const char *name, void *real, opaque_handler *handler) {
    return find_stub(name, (struct opaque_entry){real, handler, .is_gated = true});
}

void *opaque_wrap_ungated(const char *name, void *real, opaque_handler *handler) {
    return find_stub(name, (struct opaque_entry){real, handler, .is_gated = false});
}
