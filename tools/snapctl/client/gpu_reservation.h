/* Makes sure of free GPU memory. The driver's restore fails for good without it. */
#pragma once

#include "tools/snapctl/client/job.h"
#include "tools/snapctl/gpu/driver.h"

#define AUTO_RESERVATION CLEANUP(reservation_drop)

/* GPU memory that is held only so that no one else has it. Start from {0}. */
struct reservation {
    CUmemGenericAllocationHandle *handles;
    size_t count, capacity;
};

int reservation_add(struct reservation *reservation, CUdevice device, uint64_t bytes);
void reservation_drop(struct reservation *reservation);

/* Takes what the members' reports ask for. Starts the driver only if one of them asks. */
int reservation_add_for(struct reservation *reservation, const struct job *job);

/* Before a resume: fails unless that much is free. */
int reservation_check(const struct job *job);
