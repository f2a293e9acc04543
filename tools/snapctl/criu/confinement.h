/* How an agent's worker confines CRIU. CRIU starts with the host's files, since it loads libraries,
 * reads a cache and runs programs. Its plugin then moves it to the caller's mounts, and for a
 * restore gives it the caller's rights. Both snapctl and the plugin include this. */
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
    struct credentials credentials;
};
