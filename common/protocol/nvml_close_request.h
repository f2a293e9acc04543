/* How a dump has a process close NVML. The process holds a memfd of this name, with this struct in
 * it. The dump locks the file with flock, wakes the futex, and waits for `is_closed`. NVML stays
 * closed until the lock is gone: when the dump ends, however it ends, and in every copy. */
#pragma once

#include <stdint.h>

#define NVML_REQUEST_NAME "gpusnap-nvml"

struct nvml_request {
    uint32_t is_closed; /* also the futex */
    char blocker[76];   /* a call whose result would not outlive the closing, or "" */
};
