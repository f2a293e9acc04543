/* The GPU's side of a restore. It loads device memory on threads of its own while CRIU works, and
 * then hands that to the copy. */
#pragma once

#include <jansson.h>

#include "common/store/reader.h"

struct loader_options {
    struct snapshot *snapshot;
    const json_t *metadata;
    const char *device;        /* --device, or NULL */
    const char *const *values; /* --set, each as KEY=VALUE */
    size_t value_count;
    uint64_t timeout_ms;
    enum reading reading;
};

struct loader;

/* Takes this host's turn to restore, which it keeps until the copy has its contexts, and starts
 * loading. Needs gpus_prepare() and cufile_prepare(). */
int loader_start(const struct loader_options *options, struct loader **ret_loader);

/* Waits until it has chosen a GPU and has the memory. */
int loader_admit(struct loader *loader);

/* Gives up the copy's end of a member's lifeline, for CRIU to put in place; -1 if there is none. */
int loader_take_lifeline(struct loader *loader, size_t member);

/* Once CRIU has let the copy run: gives it its GPU state, and releases it. If this fails, or never
 * happens, the copy's members kill themselves. */
int loader_hand_over(struct loader *loader);

/* Adds its phases and the copy's to an object of names and seconds. */
void loader_report(const struct loader *loader, json_t *phases);

/* Once it has handed over: how the memory was read, as io_path_taken() says, and how much of it
 * came through cuFile. */
const char *loader_io_path(const struct loader *loader, uint64_t *ret_cufile_bytes);

/* Stops the loading, and frees all that no copy has taken. */
void loader_close(struct loader **loader);
