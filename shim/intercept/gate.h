/* Every driver call passes the gate, so closing it gives the engine the GPU to itself.
 *
 * A thread marks itself and then reads the epoch; the closer changes the epoch and then reads the
 * marks. With a fence on each side, at least one sees the other. Where the kernel allows, the
 * closer runs the callers' fences for them, with membarrier. While the gate stays open, a call
 * writes only to its own thread's memory. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "common/base/util.h"
#include "common/gpu/driver.h"

struct caller {
    atomic_uint depth; /* calls in progress; nested ones pass a closed gate */
    bool closer_fences;
    uint64_t epoch; /* at its last pass */
    _Atomic uint64_t launches;
    struct caller *prev, *next;
};

extern _Thread_local struct caller gate_caller __attribute__((tls_model("initial-exec")));
extern _Atomic uint64_t gate_epoch;

__attribute__((cold)) CUresult gate_enter_slowly(void);

/* Parks while the gate is closed. Anything but success is the call's result, and needs no leave. */
ALWAYS_INLINE CUresult gate_enter(void) {
    unsigned depth = atomic_load_explicit(&gate_caller.depth, memory_order_relaxed);
    atomic_store_explicit(&gate_caller.depth, depth + 1, memory_order_release);
    if (__builtin_expect(!gate_caller.closer_fences, 0))
        gate_caller.depth = depth + 1; /* again, as a fence */
    atomic_signal_fence(memory_order_seq_cst);
    if (__builtin_expect(gate_caller.epoch == gate_epoch, 1) || depth > 0)
        return CUDA_SUCCESS;
    return gate_enter_slowly();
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

/* Moves the fences to the closer, if it can. This may take some milliseconds. */
void gate_lighten(void);

/* Parks new calls. Those in progress go on until gate_is_empty(). */
int gate_close(void);
bool gate_is_empty(void);
void gate_open(void);

/* From now on every call, parked ones too, returns this status. */
void gate_fail(CUresult status);

/* For the engine's threads, on which the driver may run the program's callbacks. */
void gate_exempt_thread(void);

uint64_t gate_launches(void);

void gate_reset_in_child(void);
