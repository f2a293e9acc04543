/* This host's GPUs, and which of them a snapshot goes to. */
#pragma once

#include <jansson.h>

#include "common/protocol/protocol.h"
#include "tools/snapctl/gpu/driver.h"

struct uuid_text {
    char text[41]; /* "GPU-" and 36 more, as nvidia-smi prints it */
};
struct uuid_text uuid_text(struct gpu_uuid uuid);
bool uuid_parse(const char *text, struct gpu_uuid *ret_uuid); /* "GPU" and dashes are optional */

/* Starts the driver so that it sees every GPU, whatever CUDA_VISIBLE_DEVICES says, and finds one.
 * Call gpus_prepare() first, before any thread starts: it changes the environment. */
void gpus_prepare(void);
int gpus_find(struct gpu_uuid uuid, CUdevice *ret_device);

/* Puts the environment back. Call it before becoming another program. */
void gpus_unprepare(void);

/* What CUDA_VISIBLE_DEVICES said before gpus_prepare() took it away, or NULL. */
const char *gpus_visible(void);

struct gpu {
    CUdevice device; /* only of this host's */
    struct gpu_uuid uuid;
    char name[128], bus[32];
    unsigned capability;
    uint64_t bytes;
};

struct gpus {
    struct gpu items[CONTROL_GPUS_MAX];
    size_t count;
};

/* Starts the driver in the same way, and lists the GPUs by index. */
int gpus_read(struct gpus *ret_gpus);

/* Refuses a GPU whose device file an agent's caller may not open. */
int gpus_check_allowed(CUdevice device);

json_t *gpus_json(const struct gpus *gpus);
int gpus_from_json(const json_t *json, struct gpus *ret_gpus);

#define SHARES_MAX 256

/* What one member has on one GPU. */
struct share {
    size_t member;
    uint64_t known_as; /* the GPU's number in that member */
    uint64_t needed_bytes;
    CUdevice device; /* where it goes, in this process's driver */
};

struct placement {
    struct share shares[SHARES_MAX]; /* member by member */
    size_t share_count;
    struct gpu_moves moves;        /* complete, or empty if nothing moves */
    char caveat[FAILURE_TEXT_MAX]; /* what the program may know wrongly there, or empty */
};

/* The GPUs that placement_choose() may give to those that a dump uses. */
int placement_list_allowed(const char *device, struct gpus *ret_gpus);

/* Starts the driver, and chooses by `device` (--device, or NULL), or else by CUDA_VISIBLE_DEVICES.
 * Refuses a GPU of another model, and one that is too small. */
int placement_choose(const json_t *metadata, const char *device, struct placement *ret_placement);
