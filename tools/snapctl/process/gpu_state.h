/* The GPU state of a tree's members: the metadata's "members". A restore loads device memory on
 * threads of its own while CRIU works, and then hands that to the copy.
 *
 * A member has "pid", "engine", "log" and "shares". A share is its part of one GPU: "gpu" (a UUID),
 * "device" (its number in the process) and "needed_bytes". */
#pragma once

#include "common/store/writer.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/process/gpu_suspend.h"

struct loader;

struct loader_options {
    struct snapshot *snapshot;
    const json_t *metadata;
    const char *device;        /* --device, or NULL */
    const char *const *values; /* --set, each as KEY=VALUE */
    size_t value_count;
    const char *const *ports; /* --port, each as OLD=NEW; see listeners.h */
    size_t port_count;
    uint64_t timeout_ms;
    enum reading reading;
    bool quiet;           /* no warning of a new PCI bus id */
    bool is_new_instance; /* of a server, which must not repeat the last one's random numbers */
    const char *dump_store, *dump_tag; /* for the copy's own dumps; NULL leaves the original's */
    const char *store; /* that the snapshot is read from; NULL if it is a remote's */
    /* Unless NULL, the loader's thread calls it first, while CRIU works. It may set the device. */
    int (*make_room)(struct loader_options *options, void *context);
    void *context;
};

/* The first fills in all of `info` but the metadata. The second adds their state to a writer, which
 * must have been made after members_park(). Neither talks to them. */
void gpu_dump(const struct members *members, struct snapshot_info *info, json_t *metadata);
int gpu_dump_contents(const struct members *members, struct store_writer *writer);

/* Chooses among this host's GPUs, or refuses. It starts the driver, and needs gpus_prepare(). */
int gpu_check(const struct loader_options *options, struct placement *ret_placement);

/* Waits for admission, which it keeps until the copy has its contexts. Then it starts the loader,
 * which begins with gpu_check(). With make_room(), it is the loader that waits, after that. Needs
 * gpus_prepare() and cufile_prepare(). */
int gpu_restore(const struct loader_options *options, struct loader **ret_loader);

/* Waits until it has chosen a GPU and has the memory. */
int loader_admit(struct loader *loader);

/* Gives up the copy's end of a member's control socket, for CRIU to put in place; or -1. */
int loader_take_control_socket(struct loader *loader, size_t member);

/* Once CRIU has let the copy run: gives it its GPU state, and releases it. If this fails, or never
 * happens, the copy's members kill themselves. */
int loader_hand_over(struct loader *loader);

/* Afterwards: adds its phases and the copy's to an object of names and seconds. Returns how the
 * memory was read, as io_path_taken() says, and gives how much of it came through cuFile. */
const char *loader_report(const struct loader *loader, json_t *phases, uint64_t *ret_cufile_bytes);

/* Stops the loading, and frees all that no copy has taken. */
void loader_close(struct loader **loader);
