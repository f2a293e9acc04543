/* The address space as the device sees it. */
#pragma once

#include "tests/driver/backing.h"
#include "tests/driver/context.h"

enum region_kind {
    REGION_ALLOCATED,
    REGION_POOLED,
    REGION_IMPORTED, /* through legacy IPC */
    REGION_GLOBAL,
    REGION_MAPPED,
    REGION_MANAGED, /* from here on, host memory with no backing */
    REGION_PINNED,
    REGION_REGISTERED,
};

struct region {
    struct object object;
    enum region_kind kind;
    CUdevice device;
    uint64_t start, size;
    struct backing *backing;
    uint64_t mapping_start, mapping_size; /* the whole pages or granules that it lies in */
    void *owner;                          /* its block, or for a mapping its physical memory */
    unsigned host_flags;
    bool sync_memops, maps_host_memory;
    struct ticket *ticket;                         /* if it has an IPC handle */
    _Atomic CUmemAccess_flags host_access;         /* of a mapping of host memory */
    _Atomic CUmemAccess_flags access[DEVICES_MAX]; /* of a mapping or a pool's block */
};

/* Makes the region reachable. Its `finish` function must call region_withdraw. */
void region_publish(struct region *region);
void region_withdraw(struct region *region);

/* Any region that overlaps the range, or NULL. */
struct region *region_overlapping(uint64_t start, uint64_t size);

static inline struct region *region_at(uint64_t address) {
    return region_overlapping(address, 1);
}

bool region_exists(bool (*matches)(const struct region *region));

/* Whether a copy may cover the range: one region does, or mappings side by side. */
bool region_covers(uint64_t start, uint64_t size, bool write);

/* For running work, without the driver's lock. `kernel_context` is NULL for a copy, which reaches
 * every device. Return CUDA_ERROR_ILLEGAL_ADDRESS on a fault. NULL `bytes` writes zeros. */
CUresult device_read(const struct context *kernel_context, uint64_t address, void *bytes,
                     uint64_t size);
CUresult device_write(const struct context *kernel_context, uint64_t address, const void *bytes,
                      uint64_t size);
CUresult device_copy(const struct context *kernel_context, uint64_t to, uint64_t from,
                     uint64_t size);

/* Reads a flag that the host may be setting at this moment. */
CUresult device_poll(const struct context *kernel_context, uint64_t address, int *ret_flag);

/* Whether the process itself can read the byte. */
bool host_can_read(uint64_t address);
