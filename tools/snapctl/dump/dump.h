/* Saves a process tree as a `process` snapshot. */
#pragma once

#include <jansson.h>

#include "common/store/store.h"

struct dump_options {
    pid_t root;
    const char *store;  /* absolute; NULL for the process's own */
    const char *tag;    /* NULL for the process's own */
    const char *engine; /* NULL for auto */
    bool leave_running;
    uint64_t timeout_ms;
    const char *const *includes; /* absolute */
    size_t include_count;
};

/* Any failure leaves the tree running. The caller must have no other thread yet, and must not be a
 * descendant of the root. Unless `phases` is NULL, adds names and seconds to that object. */
int dump_tree(const struct dump_options *options, struct snapshot_info *ret_info, json_t *phases);
