/* How CRIU is confined, for an agent's worker and for any dump in other mounts. CRIU starts with
 * the host's files, since it loads libraries, reads a cache and runs programs. Its plugin then
 * moves it to the program's mounts, and for a restore gives it the caller's rights. Both snapctl
 * and the plugin include this. */
#pragma once

#include "tools/snapctl/base/caller.h"

/* Set in the environment of a CRIU that is to be confined. */
#define CONFINED_VARIABLE "GPUSNAP_CONFINED"

/* CRIU's descriptors, after its socket, its folder and its plugin. */
enum {
    CONFINEMENT_FD = 6, /* a file with the struct below */
    CONFINEMENT_MOUNTS_FD,
    CONFINEMENT_CGROUPS_FD,
};

struct confinement {
    bool is_applied; /* the plugin sets it, since CRIU would go on without a plugin */
    bool restores;
    bool keeps_filters; /* see plugin/keep_filters.c */
    struct credentials credentials;
};

/* A file in the image's folder, for root's restore of a user's program: see plugin/user_calls.c.
 * The plugin deletes it, since CRIU would go on without a plugin. */
#define USERS_FILE "users"

/* What the dump has found that the program's users could not get again by themselves. */
struct root_steps {
    bool binds_anywhere; /* the dump is too old to tell */
    bool needs_sticky;
};

/* After it come the paths of the sockets that root had bound, each with a NUL, and an empty one. */
struct users {
    struct root_steps steps;
    size_t count;
    struct credentials items[]; /* of each process that is not root's */
};

/* In CRIU's log, before the name of a call. */
#define FILTER_PROBLEM "a seccomp filter forbids"

/* A file in the image's folder, for the thread with that id: see plugin/finish_copy.c. */
#define WITHHELD_FILE "withheld-%u"
#define SIGNAL_COUNT 64

struct withheld {
    struct rseq_area {
        uint64_t address, size, signature;
    } rseq;
    /* These are set only for a main thread. */
    bool is_dumpable;
    struct raw_action { /* as the kernel takes it; no handler if the image has kept it */
        uint64_t handler, flags, restorer, mask;
    } actions[SIGNAL_COUNT];
};
