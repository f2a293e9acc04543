/* What the generated wrappers are made of. */
#pragma once

#include <errno.h>

#include "hooks.h"
#include "shim/graphs/exec.h"
#include "shim/intercept/gate.h"
#include "shim/intercept/lookup.h"
#include "shim/intercept/notes.h"
#include "shim/intercept/translate.h"
#include "shim/objects/allocation.h"
#include "shim/objects/crossing.h"
#include "shim/objects/lease.h"
#include "shim/objects/obstacles.h"
#include "shim/objects/vmm.h"

#define EXPORT __attribute__((visibility("default")))

#define ENTER(name)                                                                                \
    CUresult refusal = gate_enter();                                                               \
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

/* A call must not fail for want of memory that a snapshot has borrowed. */
#define WITH_ROOM(call)                                                                            \
    __extension__({                                                                                \
        CUresult first_ = (call);                                                                  \
        first_ == CUDA_ERROR_OUT_OF_MEMORY &&lease_may_be_to_blame() ? (call) : first_;            \
    })

#define WRAPPER(name)                                                                              \
    { #name, (void *)name, (void *const *)&driver.name }
