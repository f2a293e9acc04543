/* What the engine holds while it writes a snapshot or builds graphs behind a running program: spare
 * device memory, and the use of its contexts. The program comes first. It is told that the memory
 * is free, and a call that needs it, or that ends a context, waits for the lease to end. */
#pragma once

#include "common/gpu/driver.h"

/* Leases up to `most` bytes on the current context's GPU, and never over half of what is free, for
 * the sake of other processes. Returns how many. Once for each GPU, while the gate is closed. */
uint64_t lease_take(CUdevice device, uint64_t most, uint64_t *ret_address);

/* Gives it all back. No queued work may use it. */
void lease_end(void);

void lease_await(void);

/* For a call that ran out of memory: waits, and returns whether it is worth making again. */
__attribute__((cold)) bool lease_may_be_cause(void);
