/* Counts what the program has, and finds what stands in the way of saving it. This is safe while
 * the program runs. */
#pragma once

#include <netinet/in.h>

#include "shim/core/blockers.h"

struct preflight {
    struct reasons reasons;
    uint64_t objects[RECORD_TYPE_END];
    uint64_t device_bytes, pinned_bytes;
    uint64_t devices;    /* a set */
    CUdevice device;     /* the first of them */
    unsigned capability; /* of them all */
    bool uses_nccl;
    char peer[INET6_ADDRSTRLEN]; /* a host that may have another of its ranks, or "" */
};
int preflight_run(struct preflight *ret_preflight);

/* Refuses if a snapshot would miss device memory. */
int preflight_allows_snapshot(const struct reasons *reasons);
