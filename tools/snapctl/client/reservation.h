/* Makes sure of free GPU memory. The driver's restore fails for good without it. */
#pragma once

#include "tools/snapctl/client/job.h"
#include "tools/snapctl/gpu/driver.h"

#define AUTO_BALLAST CLEANUP(ballast_drop)

/* GPU memory that is held only so that no one else has it. Start from {0}. */
struct ballast {
    CUmemGenericAllocationHandle *handles;
    size_t count, capacity;
};

int ballast_add(struct ballast *ballast, CUdevice device, uint64_t bytes);
void ballast_drop(struct ballast *ballast);

/* Takes what the members' reports ask for. Starts the driver only if one of them asks. */
int ballast_add_for(struct ballast *ballast, const struct job *job);

/* Before a resume: fails unless that much is free. */
int room_check(const struct job *job);
