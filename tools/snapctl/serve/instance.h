/* The copy that `serve` runs, if any. A child restores it and ends, so that serve never loads the
 * driver. The child passes on the socket of the copy's init: if serve dies, so does the copy. */
#pragma once

#include "tools/snapctl/process/restore.h"
#include "tools/snapctl/serve/address.h"
#include "tools/snapctl/serve/event_loop.h"

enum instance_phase {
    INSTANCE_DOWN,
    INSTANCE_RESTORING,
    INSTANCE_RUNNING,
    INSTANCE_ENDING,
};

struct instance {
    const char *store;
    const char *name; /* a tag, "latest" or an id */
    struct loader_options options;
    const struct addresses *addresses; /* where the copy listens */
    struct dump_source *source;        /* or NULL */
    struct snapshot_info pushed;       /* the dump that the name means there */

    enum instance_phase phase;
    struct watch channel; /* to the child, and then to the init */
    pid_t restorer, init, pid;
    bool follows_name;         /* each restore looks for its newest dump */
    char id[SNAPSHOT_ID_SIZE]; /* of the last dump that was found */
};

/* Finds the dump. Set the first six, and the channel's handler. */
int instance_open(struct instance *instance);

/* Refuses at once what would make every restore fail. */
int instance_check(const struct instance *instance);

/* The caller must have no other thread. */
int instance_restore(struct instance *instance);

/* For an event on the channel. Returns 0 if the copy now runs, and otherwise why there is none. */
int instance_read(struct instance *instance);

/* Kills the copy, or its restore. It is down once instance_collect() has seen it go. */
void instance_end(struct instance *instance);

/* After a SIGCHLD. */
void instance_collect(struct instance *instance);
