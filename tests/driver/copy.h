/* What copies and memsets share. Their addresses are checked when they are queued. */
#pragma once

#include "tests/driver/region.h"
#include "tests/driver/stream.h"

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
    enum place place;
    bool is_pageable; /* set by side_check */
};

CUresult side_check(struct side *side, uint64_t width, uint64_t height, bool write);
bool side_is_on_host(const struct side *side);
