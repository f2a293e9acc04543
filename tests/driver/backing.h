/* The contents of device memory. They take host memory only where something has been written. */
#pragma once

#include "tests/driver/core.h"

#define GRANULE (2 * MIB)

struct backing;

/* Takes `size` bytes, a multiple of GRANULE, from the device. They hold garbage.
 * CU_DEVICE_CPU takes them from no device. */
CUresult backing_new(CUdevice device, uint64_t size, struct backing **ret_backing);
void backing_free(struct backing *backing);

/* Gives a new descriptor, which keeps the memory alive. The properties travel with it. */
CUresult backing_export(struct backing *backing, const CUmemAllocationProp *properties,
                        int *ret_fd);
CUresult backing_import(int fd, struct backing **ret_backing, CUmemAllocationProp *ret_properties);

/* For legacy IPC. Gives a descriptor that is good until the last loan ends. */
CUresult backing_lend(struct backing *backing, int *ret_fd);
void backing_end_loan(struct backing *backing);

/* Maps what another process has lent, which still counts against that process alone. */
CUresult backing_borrow(int fd, uint64_t size, struct backing **ret_backing);

/* Lets the CPU reach host memory at reserved addresses, as far as `access` says. */
void backing_expose(const struct backing *backing, uint64_t start, CUmemAccess_flags access);

uint64_t backing_size(const struct backing *backing);

/* Whether memory that was exported or imported still lives in this process. */
bool backing_any_is_shared(void);

/* Running work holds this for each piece of memory that it touches, so that unmapping meanwhile
 * makes it fault rather than crash. */
extern pthread_mutex_t access_lock;

/* These need access_lock, not the driver's. NULL `bytes` writes zeros. */
void backing_read(const struct backing *backing, uint64_t offset, void *bytes, uint64_t size);
void backing_write(struct backing *backing, uint64_t offset, const void *bytes, uint64_t size);

/* Takes addresses that the host cannot touch, at `hint` if that is free. Returns 0 on failure. */
uint64_t addresses_reserve(uint64_t hint, uint64_t size, uint64_t alignment);
void addresses_release(uint64_t start, uint64_t size);
