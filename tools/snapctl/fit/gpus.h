/* This host's GPUs, and which of them a snapshot goes to. */
#pragma once

#include <jansson.h>

#include "common/control/protocol.h"
#include "tools/snapctl/host/driver.h"

struct uuid_text {
    char text[41]; /* "GPU-" and 36 more, as nvidia-smi prints it */
};
struct uuid_text uuid_text(struct gpu_uuid uuid);

/* Starts the driver so that it sees every GPU, whatever CUDA_VISIBLE_DEVICES says, and finds one.
 * Call gpus_prepare() first, before any thread starts: it changes the environment. */
void gpus_prepare(void);
int gpus_find(struct gpu_uuid uuid, CUdevice *ret_device);

struct placement {
    CUdevice devices[CONTROL_GPUS_MAX]; /* for each member, in this process's driver */
    struct gpu_moves moves;             /* complete, or empty if nothing moves */
};

/* Starts the driver in the same way, and chooses by `device` (--device, or NULL) and by
 * CUDA_VISIBLE_DEVICES. Refuses a GPU of another model, and another driver. */
int gpus_place(const struct snapshot_info *info, const json_t *dossier, const char *device,
               struct placement *ret_placement);
