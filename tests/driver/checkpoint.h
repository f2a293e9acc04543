/* The driver's own checkpoint. */
#pragma once

#include "tests/driver/core.h"

struct order {
    enum {
        ORDER_GET_STATE,
        ORDER_LOCK,
        ORDER_CHECKPOINT,
        ORDER_RESTORE,
        ORDER_UNLOCK
    } verb;
    unsigned timeout_ms, pair_count;
    CUcheckpointGpuPair pairs[DEVICES_MAX];
};

/* For the first cuInit. */
void checkpoint_prepare(void);

/* Carries an order out in this process, and gives the state that it leaves. Takes the lock. */
CUresult checkpoint_obey(const struct order *order, CUprocessState *ret_state);
