/* The GPU's side of a restore. It loads device memory on threads of its own while CRIU works, and
 * then hands that to the copy. Threads run from loader_start() on, so fork helpers before that. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/fit/gpus.h"
#include "tools/snapctl/live/job.h"

#define AUTO_LOADER CLEANUP(loader_close)

struct loader_options {
    struct snapshot *snapshot;
    const json_t *dossier;
    const char *device;        /* --device, or NULL */
    const char *const *values; /* --set, each as KEY=VALUE */
    size_t value_count;
    uint64_t timeout_ms;
};

struct loader;

/* Makes the lifelines, and starts no thread. The options must outlive the loader. */
int loader_open(const struct loader_options *options, struct loader **ret_loader);

/* The copy's end of a member's lifeline, for CRIU to put in place. The loader owns it, and closes
 * it in loader_hand_over(); no other holder may outlast CRIU's restore. */
int loader_lifeline(const struct loader *loader, size_t member);

/* Takes this host's turn to restore, which it keeps until the hand-over, and starts loading. It
 * returns at once if no other restore was ahead, and otherwise only when it has the GPU memory. */
int loader_start(struct loader *loader);

/* Waits until it has chosen a GPU and has the memory. Let no copy run before this has succeeded. */
int loader_admit(struct loader *loader);

/* Once CRIU has let the copy run: gives it its GPU state, and releases it. If this fails, or never
 * happens, the copy's members kill themselves; the caller ends the rest of the tree. */
int loader_hand_over(struct loader *loader);

/* Adds its phases and the copy's to an object of names and seconds. */
void loader_report(const struct loader *loader, json_t *phases);

/* Stops the loading, and frees all that no copy has taken. */
void loader_close(struct loader **loader);
