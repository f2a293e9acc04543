/* The host's GPUs, and which of them each device of this process is. */
#pragma once

#include "tests/driver/core.h"

struct gpu {
    unsigned serial, capability, bus;
    char name[64];
};

struct host {
    uint64_t memory; /* of each GPU */
    bool is_exclusive;
    unsigned count;
    struct gpu gpus[DEVICES_MAX];
};

/* Reads the host, and CUDA_VISIBLE_DEVICES. */
CUresult gpus_find(void);

/* Reads the host again, and moves each device to its GPU there. A failure changes nothing. */
CUresult gpus_move(const CUcheckpointGpuPair *pairs, unsigned count);

const struct host *gpus_host(void);
int gpus_visible(void);

const struct gpu *gpu_of(CUdevice device);
CUresult gpu_device(unsigned serial, CUdevice *ret_device);
CUuuid gpu_uuid(const struct gpu *gpu);

static inline bool gpu_decompresses(const struct gpu *gpu) {
    return gpu->capability / 10 == 10;
}
