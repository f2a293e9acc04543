/* Starts a copy of a `process` snapshot. */
#pragma once

#include "tools/snapctl/process/gpu_state.h"
#include "tools/snapctl/process/listener_addresses.h"
#include "tools/snapctl/process/namespace_init.h"

#define AUTO_COPY CLEANUP(copy_close)
#define COPY_INIT                                                                                  \
    { .init.socket = -1, .init.handle = -1 }

/* Where a dump that the store may lack comes from. */
struct dump_source {
    /* Leaves *ret_snapshot NULL if the store has it by then. */
    int (*open)(struct dump_source *source, const char *id, struct snapshot **ret_snapshot);
    void (*cancel)(struct dump_source *source); /* reads of the snapshot then wait no more */
    void (*finish)(struct dump_source *source); /* once that is closed */
};

struct copy {
    struct dump_source *source; /* or NULL */
    /* Unless NULL, it sees the dump first, and may refuse it or change the options. */
    int (*accept)(struct loader_options *options, void *context);
    /* Unless NULL, it may still refuse once the GPU has made room, before the copy runs and
     * before any file has changed. */
    int (*confirm)(void *context);
    void *context;

    struct init init;
    pid_t pid;
    struct snapshot_info info;
    char *output;                        /* the file that its output goes to, or NULL */
    struct listener_addresses listeners; /* where they are now */
    const char *io_path;
    uint64_t cufile_bytes;
    json_t *phases;
};

/* Refuses a caller or a store that no restore would take. Close it whatever the result. */
int restore_open_store(const char *path, struct store **store);

/* The snapshot and metadata of `options` are for this to fill in. The caller must have no other
 * thread yet. After a failure, nothing is left running. */
int restore_copy(const char *store, const char *id, struct loader_options options, bool foreground,
                 struct copy *copy);

/* Kills the copy, unless its init has been let go. Waits for its source to finish. */
void copy_close(struct copy *copy);
