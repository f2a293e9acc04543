/* What the descriptor of exported memory is: a socket with one message that is never taken out.
 * So that one descriptor keeps both the contents and the claim on the device alive. */
#pragma once

#include "tests/driver/core.h"

struct parcel {
    struct {
        uint64_t gpu_serial, size;
        CUmemAllocationProp properties;
    } label;
    int contents;
    int claim; /* or -1 */
};

/* Returns the descriptor, or -1. */
int parcel_wrap(struct parcel *parcel);

/* Fills in a parcel whose descriptors are -1. Returns false if `fd` holds none. */
bool parcel_peek(int fd, struct parcel *parcel);

void parcel_close(struct parcel *parcel);
