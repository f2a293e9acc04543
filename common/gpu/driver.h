/* The real driver's entry points. Each goes by its exported name, such as cuMemAlloc_v2. */
#pragma once

#define __CUDA_API_VERSION_INTERNAL /* NOLINT: makes cuda.h declare every variant */
#include <cuda.h>
#include <stdbool.h>

#include "common/base/failure.h"

#define GRANULE ((uint64_t)2 << 20) /* of VMM memory */

struct driver {
#define DRIVER_ENTRY(name, parameters) CUresult(*name) parameters; /* NOLINT */
#include "driver_entries.h"
#undef DRIVER_ENTRY
};

/* Valid after driver_load(). An entry point that the driver lacks is NULL. */
extern struct driver driver;

enum driver_loading {
    DRIVER_IF_PRESENT, /* only if the program has loaded it */
    DRIVER_FROM_DISK,
};

/* Fills the table through `lookup`, which is libc's dlsym. Returns the library's handle, or NULL.
 * Any thread may call it at any time, even from a constructor. */
void *driver_load(enum driver_loading loading, void *(*lookup)(void *, const char *));

/* Whether the address lies in the driver's code. */
bool driver_owns_code(const void *address);

/* Keeps a sentence that names the call, and returns whether memory ran out. */
bool driver_explain(CUresult status, const char *call);

/* Turns a status into 0 or a failure. */
static inline int driver_check(CUresult status, const char *call) {
    if (status == CUDA_SUCCESS)
        return 0;
    return driver_explain(status, call) ? -(int)OUTCOME_RETRY : -(int)OUTCOME_FAILED;
}

#define DRIVER_CALL(name, ...)                                                                     \
    driver_check(driver.name ? driver.name(__VA_ARGS__) : CUDA_ERROR_NOT_SUPPORTED, #name)

/* 90 for compute capability 9.0. */
int driver_capability(CUdevice device, unsigned *ret_capability);

/* Such as "580.178.04", which cuDriverGetVersion does not tell. Empty if it cannot be found. */
void driver_release(char ret_release[32]);

bool driver_supports(CUdevice device, CUdevice_attribute feature);

/* Until the end of the block, this thread's calls spoil no capture of another stream. */
#define RELAXED_SCOPE()                                                                            \
    CLEANUP(driver_end_relaxing) __attribute__((unused)) int mode_before_ = driver_relax()
int driver_relax(void);
void driver_end_relaxing(const int *before);

/* Waits for its work, and destroys it. Accepts NULL. */
void driver_end_stream(CUstream stream);

/* Device memory that can do all that cuMemAlloc's can, and be exported. It needs no context. */
CUmemAllocationProp driver_memory_properties(CUdevice device);
CUresult driver_create_memory(CUdevice device, uint64_t size,
                              CUmemGenericAllocationHandle *ret_memory);
