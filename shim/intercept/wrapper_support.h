/* What the generated wrappers are made of. */
#pragma once

#include <errno.h>

#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/core/gate.h"
#include "shim/engine/ranks.h"
#include "shim/intercept/symbol_lookup.h"
#include "shim/objects/call_observers.h"
#include "shim/objects/context/polls_while_asleep.h"
#include "shim/objects/graphs/deferred.h"
#include "shim/objects/graphs/exec.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/memory/lease.h"
#include "shim/objects/memory/peer_copy.h"
#include "shim/objects/memory/vmm.h"
#include "shim/objects/translate_arguments.h"

#define EXPORT __attribute__((visibility("default")))

#define ENTER(name)                                                                                \
    CUresult refusal = gate_enter(#name);                                                          \
    PROCEED(name)

/* `answer` is whether it has been answered without a context; with success, unless it sets
 * `answered`. */
#define ENTER_TO_POLL(name, answer)                                                                \
    CUresult refusal = gate_enter_to_poll();                                                       \
    if (__builtin_expect(refusal == GATE_ASLEEP, 0)) {                                             \
        CUresult answered = CUDA_SUCCESS;                                                          \
        if (driver.name && (answer)) {                                                             \
            gate_leave();                                                                          \
            return answered;                                                                       \
        }                                                                                          \
        refusal = gate_enter_instead(#name);                                                       \
    }                                                                                              \
    PROCEED(name)

#define PROCEED(name)                                                                              \
    if (refusal != CUDA_SUCCESS)                                                                   \
        return refusal;                                                                            \
    if (!driver.name) {                                                                            \
        gate_leave();                                                                              \
        return CUDA_ERROR_NOT_SUPPORTED;                                                           \
    }

#define ENTER_UNGATED(name)                                                                        \
    if (!lookup_load_driver())                                                                     \
        return CUDA_ERROR_NOT_INITIALIZED;                                                         \
    if (!driver.name)                                                                              \
    return CUDA_ERROR_NOT_SUPPORTED

#define KEEPING_ERRNO(statement)                                                                   \
    do {                                                                                           \
        int program_errno = errno;                                                                 \
        statement;                                                                                 \
        errno = program_errno;                                                                     \
    } while (0)

/* A call must not fail for want of memory that a snapshot has leased, or that the pool can free. */
#define IS_WORTH_REPEATING(status, is_for_gpu)                                                     \
    (__builtin_expect((status) == CUDA_ERROR_OUT_OF_MEMORY, 0) &&                                  \
     (lease_may_be_cause() || ((is_for_gpu) && ranks_evict_for_call())))

#define WRAPPER(name)                                                                              \
    { #name, (void *)name, (void *const *)&driver.name }
