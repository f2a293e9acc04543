/* The NVIDIA driver, loaded on demand, since most commands must work without one. */
#pragma once

#include <cuda.h>
#include <stdbool.h>

#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuInit)                                                                                      \
    X(cuGetErrorName)                                                                              \
    X(cuDriverGetVersion)                                                                          \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGetName)                                                                             \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuDeviceTotalMem_v2)                                                                         \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemAddressFree)

struct driver {
#define DECLARE_FUNCTION(name) __typeof__(name) *name;
    DRIVER_FUNCTIONS(DECLARE_FUNCTION)
#undef DECLARE_FUNCTION
    bool has_context_events; /* cuCtxRecordEvent */
};

/* Loads it, and calls cuInit. */
int driver_start(struct driver *ret_driver);

/* Turns a status into 0, or a failure that names the call. */
int driver_check(const struct driver *driver, CUresult status, const char *call);

#define DRIVER_CALL(driver, name, ...) driver_check(driver, (driver)->name(__VA_ARGS__), #name)
