/* Saves a process tree as a `process` snapshot. */
#pragma once

#include <jansson.h>
#include <limits.h>

#include "common/protocol/protocol.h"

struct dump_options {
    pid_t root;
    struct request request; /* only its store, tag, engine and `saving` count; each may be empty */
    bool leave_running;
    bool by_signal;      /* so the tree holds progress */
    uint16_t ready_port; /* on which it was found to serve, or 0 */
    uint64_t timeout_ms;
    char (*includes)[PATH_MAX]; /* absolute */
    size_t include_count;
};

struct dumped {
    struct snapshot_info info;
    char store[PATH_MAX];
    pid_t root;
    json_t *phases; /* an object that gets names and seconds, or NULL */
};

/* Any failure leaves the tree running. The caller must have no other thread yet. */
int dump_tree(const struct dump_options *options, struct dumped *dumped);
