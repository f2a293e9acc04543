/* How much of each device's memory is taken, here and by processes that share the device file. */
#pragma once

#include "tests/driver/core.h"

CUresult capacity_take(CUdevice device, uint64_t size);
void capacity_return(CUdevice device, uint64_t size);
uint64_t capacity_left(CUdevice device);

/* A context takes memory, and in exclusive mode keeps other processes' contexts out. */
CUresult capacity_take_context(CUdevice device);
void capacity_return_context(CUdevice device);

/* Gives back all that the process has taken; takes it again, all or none. */
void capacity_leave(void);
CUresult capacity_rejoin(void);

/* A claim holds memory for as long as any process has its descriptor, or keeps it.
 * Returns an empty one, or -1 if there is no device file. */
int claim_open(void);

/* Moves memory that this process has taken to an empty claim. */
void capacity_hand_over(CUdevice device, uint64_t size, int claim);

/* Keeps the claim with no descriptor, and not in a forked child. */
void *claim_keep(int claim);
void claim_drop(void *kept);
