/* Every driver call passes the gate, so closing it gives the engine the GPU to itself.
 *
 * A thread marks itself and then reads the epoch; the closer changes the epoch and then reads the
 * marks. With a fence on each side, at least one sees the other. Where the kernel allows, the
 * closer runs the callers' fences for them, with membarrier. While the gate stays open, a call
 * writes only to its own thread's memory.
 *
 * A call is a use of the GPU, or else a poll (shim/objects/context/polls_while_asleep.h). A new
 * epoch also sends each thread's next use the slow way, which is how uses are noticed at no cost to
 * the others. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "common/base/util.h"
#include "common/gpu/driver.h"

struct caller {
    atomic_uint depth; /* calls in progress; nested ones pass a closed gate */
    bool closer_fences;
    atomic_bool only_polls;     /* in this epoch */
    uint64_t epoch, poll_epoch; /* at its last use, and at its last pass of either kind */
    _Atomic uint64_t launches;
    struct caller *prev, *next;
};

/* Defined by whoever links the gate. A call may come before any constructor could set them. */
extern const struct gate_callbacks {
    bool (*load_driver)(void);
    void (*on_slow_entry)(void); /* a thread's first call since the epoch changed */
    void (*on_thread_end)(void);
} gate_callbacks;

extern _Thread_local struct caller gate_caller __attribute__((tls_model("initial-exec")));
extern _Atomic uint64_t gate_epoch;

__attribute__((cold)) CUresult gate_enter_slowly(const char *name, bool polls);

ALWAYS_INLINE CUresult gate_pass(const char *name, bool polls) {
    unsigned depth = atomic_load_explicit(&gate_caller.depth, memory_order_relaxed);
    atomic_store_explicit(&gate_caller.depth, depth + 1, memory_order_release);
    if (__builtin_expect(!gate_caller.closer_fences, 0))
        gate_caller.depth = depth + 1; /* again, as a fence */
    atomic_signal_fence(memory_order_seq_cst);
    uint64_t epoch = polls ? gate_caller.poll_epoch : gate_caller.epoch;
    if (__builtin_expect(epoch == gate_epoch, 1) || depth > 0)
        return CUDA_SUCCESS;
    return gate_enter_slowly(name, polls);
}

/* Parks while the gate is closed. Anything but success is the call's result, and needs no leave. */
ALWAYS_INLINE CUresult gate_enter(const char *name) {
    return gate_pass(name, false);
}

/* The same for a poll, which may also get GATE_ASLEEP. It is then inside a closed gate, where there
 * may be no context. It must leave with an answer of its own, or call gate_enter_instead(). */
#define GATE_ASLEEP CUDA_ERROR_NOT_READY
ALWAYS_INLINE CUresult gate_enter_to_poll(void) {
    return gate_pass(NULL, true);
}

/* Calls from this one stretch of code never park. */
void gate_exempt_code(uintptr_t start, size_t size);
extern _Atomic uintptr_t gate_exempt_start, gate_exempt_size;

/* Enters, if the call is from there. */
ALWAYS_INLINE bool gate_enter_if_exempt(const void *caller) {
    size_t size = gate_exempt_size;
    if (__builtin_expect((uintptr_t)caller - gate_exempt_start >= size, 1))
        return false;
    gate_caller.depth++;
    return true;
}

static inline CUresult gate_enter_instead(const char *name) {
    return gate_enter_slowly(name, false);
}

ALWAYS_INLINE void gate_leave(void) {
    unsigned depth = atomic_load_explicit(&gate_caller.depth, memory_order_relaxed);
    atomic_store_explicit(&gate_caller.depth, depth - 1, memory_order_release);
}

/* For a hook that has left the gate to wait. Whatever the result, its wrapper may leave. */
CUresult gate_enter_again(void);

static inline void gate_count_launch(void) {
    uint64_t count = atomic_load_explicit(&gate_caller.launches, memory_order_relaxed);
    atomic_store_explicit(&gate_caller.launches, count + 1, memory_order_relaxed);
}

/* Moves the memory fences to the closer, if it can. This may take some milliseconds. */
void gate_use_membarrier(void);

/* Parks new calls. Those in progress go on until gate_is_empty(). */
int gate_close(void);
bool gate_is_empty(void);
void gate_open(void);

/* Opens a closed gate until the program has made this many launches; with 0, for good. */
void gate_open_for(uint64_t launches);

/* With wake on use, a closed gate lets polls in, and a use signals the futex. Opening it ends
 * that. */
void gate_set_wake_on_use(bool wakes_on_use);
bool gate_wakes_on_use(void);

/* Lets polls in without that, until it opens. */
void gate_set_answers_polls(bool answers_polls);

/* Counts as a use. */
void gate_note_use(const char *cause);

/* The first use that waits at a gate that wakes on use, if there is one. */
struct waker {
    const char *name;
    uint64_t since_ns;
};
bool gate_is_wanted(struct waker *ret_waker);

/* Whether a use has begun since the last time, or is still going on. If not, the next one signals
 * the futex. It also sets the flag, unless that is NULL or this is called again first. */
bool gate_was_used(atomic_bool *flag);

/* A count that has grown since the last time if a use has begun, gone on or waited meanwhile. */
uint64_t gate_count_uses(void);

/* From now on every call, parked ones too, returns this status. */
void gate_fail(CUresult status);

uint64_t gate_launches(void);

void gate_reset_in_child(void);
