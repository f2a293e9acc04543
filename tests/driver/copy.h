/* What copies and memsets share. Their addresses are checked when they are queued. */
#pragma once

#include "tests/driver/capture.h"
#include "tests/driver/region.h"

enum place {
    ON_DEVICE,
    ANYWHERE
};
enum timing {
    ASYNCHRONOUS,
    SYNCHRONOUS
};

struct side {
    uint64_t address, pitch;
    uint64_t layer_rows; /* from one layer of a 3D copy to the next */
    enum place place;
    bool is_pageable; /* set by side_check */
};

CUresult side_check(struct side *side, uint64_t width, uint64_t height, bool write);
bool side_is_on_host(const struct side *side);

/* The device that a checked side is on, or CU_DEVICE_CPU. */
CUdevice side_device(const struct side *side);
