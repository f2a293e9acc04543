/* What every entry point of the simulated driver shares.
 *
 * One lock guards all of its state, and every function expects it held unless it says otherwise.
 * A function that waits drops the lock meanwhile, so objects found earlier may be gone afterwards.
 * Contexts are the exception: their memory is never freed. */
#pragma once

/* Declares each variant of each entry point under its own name, and exports those defined here. */
#define __CUDA_API_VERSION_INTERNAL
#define __CUDA_API_PUSH_VISIBILITY_DEFAULT
#include <cuda.h>
#include <string.h>

#include "common/base/util.h"

#define EXPORT __attribute__((visibility("default")))

#define DEVICES_MAX 8
#define CAPABILITY 90
#define PROCESSOR_COUNT 4
#define PROCESSOR_BLOCKS 32
#define PROCESSOR_THREADS 2048
#define BLOCK_THREADS_MAX 1024
#define BLOCK_DEPTH_MAX 64
#define SHARED_BYTES_DEFAULT 49152
#define SHARED_BYTES_MAX 232448

#define CHECK(call)                                                                                \
    do {                                                                                           \
        CUresult checked_ = (call);                                                                \
        if (checked_ != CUDA_SUCCESS)                                                              \
            return checked_;                                                                       \
    } while (0)

#define REQUIRE(condition, error) CHECK((condition) ? CUDA_SUCCESS : CUDA_ERROR_##error)

/* Begins an entry point, and holds the lock until it returns. */
#define ENTER()                                                                                    \
    CHECK(call_admit(__func__));                                                                   \
    CALL_SCOPE()

/* Takes the lock, once the checkpoint lets calls in. */
#define CALL_SCOPE() CLEANUP(call_end) __attribute__((unused)) bool in_call_ = call_begin()
bool call_begin(void);
void call_end(const bool *begun);

extern pthread_mutex_t driver_lock;

/* Set while the thread runs a host function, which may not call the driver. */
extern _Thread_local bool in_host_function;

/* Set during a _ptds or _ptsz call, for which stream 0 is the thread's own. */
extern _Thread_local bool per_thread_call;

struct settings {
    const char *device_file, *hidden;
    bool misplace;
    int version;
};

CUresult device_check(CUdevice device);

/* The rest of this file needs no lock. */
const struct settings *settings(void);

bool is_initialised(void);
CUresult inject_fault(const char *name);
CUresult call_admit(const char *name);

/* A number that is never given twice, and never 0. */
uint64_t new_id(void);
uint64_t thread_id(void);

/* Abort if the host has no memory. */
void *allocate(size_t size);
void *duplicate(const void *bytes, size_t size);

__attribute__((format(printf, 1, 2))) void complain(const char *format, ...);

/* Ends an entry point by storing its result, if the caller gave a place for it. */
#define ANSWER(pointer, value)                                                                     \
    ((pointer) ? (*(pointer) = (value), CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE)

#define SET_IF_ASKED(pointer, value) ((void)ANSWER(pointer, value))
